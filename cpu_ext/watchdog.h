// Frees a device whose unit has stopped. It needs neither the GIL nor the GPU's driver, since the
// thread that holds those may be the one that is stuck.
#pragma once

#include <sysexits.h>

#include <thread>
#include <utility>
#include <vector>

#include "channel.h"

namespace hm {

constexpr std::chrono::milliseconds kTick{100};

[[noreturn]] inline void stop_process() {
  constexpr char kMessage[] =
      "vllm-hybrid-moe: a unit of the CPU pool has died, stalled or refused its work. This worker "
      "stops, so that no other goes on with its result. Start the engine again.\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage, sizeof kMessage - 1);
  _exit(EX_SOFTWARE);
}

// While it lives, it ends the channel if a unit makes no progress for so long.
class Watchdog {
 public:
  Watchdog(const Channel& channel, int patience_milliseconds)
      : channel_(channel),
        patience_ticks_(patience_milliseconds / kTick.count()),
        thread_([this](std::stop_token stop) { watch(stop); }) {}

 private:
  // Counts ticks and not time, so that suspending the whole server is no stall.
  void watch(std::stop_token stop) {
    const std::stop_callback wake(stop, [this] { bell_.ring(); });
    std::vector<uint32_t> progress(channel_.units), stuck_ticks(channel_.units);
    while (!stop.stop_requested()) {
      const Status status = channel_.status();
      bool released = false;
      for (int unit = 0; unit < channel_.units; ++unit) {
        Mailbox& mailbox = channel_.mailboxes[unit];
        const uint32_t before = std::exchange(progress[unit], mailbox.progress.load());
        const bool is_asked = mailbox.request != 0;
        stuck_ticks[unit] = is_asked && progress[unit] == before ? stuck_ticks[unit] + 1 : 0;
        mailbox.silent_ms = stuck_ticks[unit] * kTick.count();
        if (status != Status::kOpen || stuck_ticks[unit] > patience_ticks_) {
          mailbox.end(status != Status::kOpen ? status : Status::kStalled);
          if (mailbox.is_vital && mailbox.status != Status::kClosed) stop_process();
          // After the end, a GPU still has the rest of its step's layers to get through.
          if (is_asked) mailbox.release(), released = true;
        }
      }
      bell_.sleep([&] { return stop.stop_requested(); }, released ? kTick / 50 : kTick);
    }
  }

  const Channel channel_;
  const uint32_t patience_ticks_;
  Bell bell_;
  std::jthread thread_;
};

}  // namespace hm
