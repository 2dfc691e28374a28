// Spin briefly, then sleep on a futex. Works between threads and between processes.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

namespace hm {

using Clock = std::chrono::steady_clock;
using Microseconds = std::chrono::microseconds;

inline int64_t nanoseconds_now() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// True once `ready()` is; false after `patience`. It yields as it spins, since the thread that
// it waits for may need this very core.
template <class Ready>
bool spin_until(Ready ready, Microseconds patience) {
  for (Clock::time_point start{};; sched_yield()) {
    for (int i = 0; i < 32; ++i, relax())
      if (ready()) return true;
    const Clock::time_point now = Clock::now();
    if (start == Clock::time_point{}) start = now;
    if (now - start >= patience) return false;
  }
}

// Ringing costs a system call only when somebody sleeps.
class Bell {
 public:
  // Call after the sequentially consistent write that makes a sleeper's `ready()` true.
  void ring() {
    if (sleepers_ == 0) return;
    ++rings_;
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Returns when ready, rung or out of time; true if it was rung.
  template <class Ready>
  bool sleep(Ready ready, Microseconds limit) {
    const uint32_t rings = rings_;
    ++sleepers_;
    const timespec timeout{limit.count() / 1000000, limit.count() % 1000000 * 1000};
    if (!ready()) syscall(SYS_futex, &rings_, FUTEX_WAIT, rings, &timeout, nullptr, 0);
    --sleepers_;
    return rings_ != rings;
  }

  template <class Ready>
  void wait(Ready ready, Microseconds spin, Microseconds nap = std::chrono::seconds(1)) {
    while (!spin_until(ready, spin))
      while (!sleep(ready, nap) && !ready()) {
      }
  }

  // After its only sleeper was killed, and so never took itself off the count.
  void forget_sleeper() { sleepers_ = 0; }

 private:
  std::atomic<uint32_t> rings_{0};
  std::atomic<uint32_t> sleepers_{0};
};

}  // namespace hm
