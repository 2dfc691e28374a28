#include "team.h"

#include <linux/mempolicy.h>

#include <cerrno>

namespace hm {

// Long enough to bridge the work between two layers of a decode step.
constexpr Microseconds kSpin{1000};

Team::Team(int threads) {
  for (int thread = 1; thread < threads; ++thread)
    helpers_.emplace_back([this, thread](std::stop_token stop) { help(stop, thread); });
}

void Team::help(std::stop_token stop, int thread) {
  const std::stop_callback wake(stop, [this] { work_.ring(); });
  while (!stop.stop_requested()) {
    work_.wait([&] { return unclaimed_ > 0 || stop.stop_requested(); }, kSpin);
    take_tasks(thread);
  }
}

void Team::dispatch(int tasks, const void* context, Function function) {
  if (tasks == 1) return function(context, 0, 0);
  const std::lock_guard lock(one_job_);
  function_ = function, context_ = context, tasks_ = tasks;
  unfinished_ = tasks;
  unclaimed_ = tasks;
  work_.ring();
  take_tasks(0);
  finished_.wait([this] { return unfinished_ == 0; }, kSpin);
}

void Team::take_tasks(int thread) {
  int done = 0;
  for (int left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    function_(context_, tasks_ - left, thread);
    ++done;
    left = unclaimed_;
  }
  if (done && (unfinished_ -= done) == 0) finished_.ring();
}

int Team::pin(int thread, const cpu_set_t* mask, size_t mask_bytes) {
  const pthread_t pinned = thread ? helpers_[thread - 1].native_handle() : pthread_self();
  return pthread_setaffinity_np(pinned, mask_bytes, mask);
}

int bind_memory(const unsigned long* mask, size_t mask_bytes) {
  return syscall(SYS_set_mempolicy, MPOL_BIND, mask, mask_bytes * CHAR_BIT + 1) == 0 ? 0 : errno;
}

}  // namespace hm
