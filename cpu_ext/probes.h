// The machine's limits, for benchmarks to stand beside.
#pragma once

#include "kernels.h"
#include "team.h"

namespace hm {

constexpr size_t kTaskBytes = 1 << 22, kAhead = 2048;

// One word of a line brings all of it in, so no instruction set could read faster.
inline uint64_t touch_lines(const uint8_t* start, int streams) {
  const size_t length = kTaskBytes / streams;
  uint64_t sum = 0;
  for (size_t offset = 0; offset < length; offset += kLine)
    for (const uint8_t* line = start + offset; line < start + kTaskBytes; line += length) {
      __builtin_prefetch(line + kAhead / streams);
      sum += *line;
    }
  return sum;
}

// Returns the bytes read. `streams` is a power of two: some CPUs need several to fill their queues.
inline size_t probe_memory(Team& team, const uint8_t* data, size_t size, int streams) {
  const int tasks = size / kTaskBytes;
  team.run(tasks, [&](int task, int) {
    const uint64_t sum = touch_lines(data + task * kTaskBytes, streams);
    asm volatile("" : : "r"(sum));
  });
  return tasks * kTaskBytes;
}

// Returns the multiply-adds done.
inline int64_t probe_dots(Team& team, const Kernels& kernels, int rounds) {
  std::atomic<int64_t> done = 0;
  team.run(team.size(), [&](int, int) { done += kernels.repeat_dots(rounds); });
  return done;
}

}  // namespace hm
