// Persistent threads that share out numbered tasks.
#pragma once

#include <mutex>
#include <thread>
#include <vector>

#include "waiting.h"

namespace hm {

class Team {
 public:
  // The thread that calls `run` counts as one of `threads`.
  explicit Team(int threads);

  int size() const { return static_cast<int>(helpers_.size()) + 1; }

  // 0, or why the system refused. Thread 0 is the caller. `mask` has a bit for each CPU.
  int pin(int thread, const cpu_set_t* mask, size_t mask_bytes);

  // Calls body(task, thread) for every task below `tasks`. It waits for the tasks and not for the
  // threads, so a helper that sleeps or has lost its core delays nothing.
  template <class Body>
  void run(int tasks, const Body& body) {
    dispatch(tasks, &body, [](const void* context, int task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

 private:
  using Function = void (*)(const void* context, int task, int thread);
  void dispatch(int tasks, const void* context, Function function);
  void help(std::stop_token stop, int thread);
  void take_tasks(int thread);

  std::mutex one_job_;
  // Read only after claiming a task, which keeps the job from ending.
  Function function_ = nullptr;
  const void* context_ = nullptr;
  int tasks_ = 0;
  alignas(64) std::atomic<int> unclaimed_{0};
  Bell work_;
  alignas(64) std::atomic<int> unfinished_{0};
  Bell finished_;
  // Last, so that they end before what they use. Tasks read `size`, so it has its own cache line.
  alignas(64) std::vector<std::jthread> helpers_;
};

// For the caller and the threads that it starts later. As `pin`, with a bit for each NUMA node.
int bind_memory(const unsigned long* mask, size_t mask_bytes);

}  // namespace hm
