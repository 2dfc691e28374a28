#include "guard.h"

#include <signal.h>
#include <sys/mman.h>
#include <sysexits.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <mutex>

namespace hm {
namespace {

// A signal handler may walk the list at any time, so guards are used again and never freed.
std::atomic<Guard*> guards{nullptr};
struct sigaction displaced;
std::atomic<bool> has_passed_on{false};

Guard* guard_of(const void* address) {
  for (Guard* guard = guards; guard; guard = guard->next)
    if (const uintptr_t start = guard->start;
        start && uintptr_t(address) - start < uintptr_t(guard->mapped.st_size))
      return guard;
  return nullptr;
}

void on_bus_error(int, siginfo_t* fault, void*) {
  Guard* guard = fault->si_code > 0 ? guard_of(fault->si_addr) : nullptr;
  if (!guard) {
    // Python's faulthandler, if it came later, prints its trace and raises the signal again.
    // Returning repeats the fault, and then it comes here with its address.
    if (fault->si_code == SI_TKILL && fault->si_pid == getpid() && !has_passed_on.exchange(true))
      return;
    sigaction(SIGBUS, &displaced, nullptr);
    displaced = {};  // the default, should that handler hand it back
    raise(SIGBUS);
    return;
  }
  guard->is_lost = true;
  if (guard->readers > 0 &&
      mmap(reinterpret_cast<void*>(guard->start.load()), guard->mapped.st_size, PROT_READ,
           MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED)
    return;
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, guard->complaint, strlen(guard->complaint));
  _exit(EX_IOERR);
}

// Ray and Python put in handlers of their own, so this is done again whenever a guard is asked for.
void take_the_signal() {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  struct sigaction ours = {}, current;
  ours.sa_sigaction = on_bus_error, ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &ours, &current);
  if (current.sa_sigaction != on_bus_error) displaced = current;
}

Guard* vacant_guard() {
  for (Guard* guard = guards; guard; guard = guard->next)
    if (!guard->is_taken.exchange(true)) return guard;
  Guard* guard = new Guard;
  guard->next = guards;
  while (!guards.compare_exchange_weak(guard->next, guard)) {
  }
  return guard;
}

}  // namespace

Guard* Guard::take(const void* start, int file, const char* path) {
  Guard* guard = vacant_guard();
  guard->file = file, guard->is_lost = false;
  fstat(file, &guard->mapped);
  snprintf(guard->complaint, sizeof guard->complaint,
           "vllm-hybrid-moe: the pack %s was truncated or changed while in use, or its disk has "
           "failed. Check it with `hybrid-moe inspect`, and start again.\n",
           path);
  guard->start = uintptr_t(start);
  take_the_signal();
  return guard;
}

void Guard::vacate() {
  start = 0;
  close(file);
  is_taken = false;
}

Guard* Guard::of(const void* address) {
  Guard* guard = guard_of(address);
  if (guard) take_the_signal();
  return guard;
}

}  // namespace hm
