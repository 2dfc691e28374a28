// Reading pieces of a pack past the page cache, and checking each before it is used.
#pragma once

#include <condition_variable>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "channel.h"

namespace hm {

// What is read and cached as one: a block of one plane, or all of a plane's small blocks.
// native/disk.py makes them.
struct Piece {
  int64_t offset;  // in the file
  uint64_t digest;
  int32_t block_bytes, blocks;
  int64_t room;  // the whole pages that it is read into

  int64_t size() const { return int64_t(block_bytes) * blocks; }
};

uint64_t digest(const uint8_t* bytes, size_t size);

struct File {
  const char* path;
  int32_t descriptor;
  int32_t page;  // direct reads start and end on its multiples
  bool is_direct;

  static constexpr int kTruncated = -1, kDamaged = -2;
  // Bytes [offset, offset + size) land at pages + offset % page. 0, kTruncated or an errno.
  int read(uint8_t* pages, int64_t offset, int64_t size) const;
  // The same, or kDamaged.
  int read_piece(uint8_t* pages, const Piece& piece) const;
};

// Threads that read in the order of asking. Reads are in numbered groups, one for each expert.
class Readers {
 public:
  struct Read {
    Piece piece;
    uint8_t* pages;
    int group;
    Clock::time_point due{};
  };

  // A `bytes_a_second` above 0 simulates a slower link.
  Readers(const File& file, int threads, int groups, int max_reads, double bytes_a_second);

  // At most `max_reads` between two moments with nothing to read.
  void ask(std::span<const Read> reads);
  bool is_done(int group) const { return left_[group] == 0; }
  uint64_t finished_reads() const { return finished_reads_; }
  // After the first failure nothing more is read, and its group is never done.
  Status status() const { return status_; }
  void fail(Status status, const std::string& what);
  // All the time so far with a read outstanding.
  Clock::duration busy_time() const;

  // Rung when a group is done, and on failure.
  Bell news;

 private:
  void work(std::stop_token stop);
  void report(int error, const Piece& piece);

  const std::string path_;
  const File file_;
  const double bytes_a_second_;
  std::vector<std::atomic<int>> left_;
  std::atomic<uint64_t> finished_reads_{0};
  std::atomic<Status> status_{Status::kOpen};

  std::mutex mutex_;
  std::condition_variable asked_;
  std::vector<Read> queue_;
  size_t claimed_ = 0, outstanding_ = 0;
  Clock::time_point link_free_;
  // Twice the busy time. While busy it is odd, and less the clock: so it is read with no lock.
  std::atomic<Clock::rep> busy_{0};
  std::vector<std::jthread> threads_;  // last, so that they end before what they use
};

}  // namespace hm
