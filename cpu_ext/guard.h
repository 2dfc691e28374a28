// Watches over a mapped file, so that one that changes under its readers fails clearly.
#pragma once

#include <limits.h>
#include <sys/stat.h>

#include <atomic>
#include <cstdint>

namespace hm {

// Touching a mapping past its file's end, or on a failing disk, raises SIGBUS. Between `enter` and
// `leave` the reader then sees zeros, and is told. At any other time the process says why and ends.
struct Guard {
  // `start` maps the whole of `file`, which the guard takes over until `vacate`.
  static Guard* take(const void* start, int file, const char* path);
  void vacate();
  // Null for memory that maps no guarded file.
  static Guard* of(const void* address);

  void enter() { ++readers; }
  // False if what was read cannot be trusted. Overwriting, and a cut within a page, raise nothing,
  // so it looks at the file too.
  bool leave() {
    --readers;
    struct stat now;
    return !is_lost && fstat(file, &now) == 0 && now.st_size == mapped.st_size &&
           now.st_mtim.tv_sec == mapped.st_mtim.tv_sec &&
           now.st_mtim.tv_nsec == mapped.st_mtim.tv_nsec;
  }

  std::atomic<uintptr_t> start{0};
  std::atomic<int> readers{0};
  std::atomic<bool> is_lost{false}, is_taken{true};
  int file;
  struct stat mapped;
  char complaint[PATH_MAX + 256];
  Guard* next;
};

}  // namespace hm
