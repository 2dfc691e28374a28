#include "disk.h"

#include <fcntl.h>

#include <cstdio>
#include <cstring>
#include <system_error>

namespace hm {

// Never stored, so it need only be quick. Each step is one-to-one, so a single changed word always
// shows; the lanes keep the multiplier busy.
uint64_t digest(const uint8_t* bytes, size_t size) {
  const auto mix = [](uint64_t state, uint64_t word) {
    return std::rotl(state + word * 0x9e3779b97f4a7c15, 31) * 0xd1342543de82ef95;
  };
  uint64_t a = 1, b = 2, c = 3, d = 4;
  const auto word = [&](size_t at) {
    uint64_t value;
    std::memcpy(&value, bytes + at, sizeof value);
    return value;
  };
  size_t at = 0;
  for (; at + 32 <= size; at += 32) {
    __builtin_prefetch(bytes + at + 1024);
    a = mix(a, word(at)), b = mix(b, word(at + 8));
    c = mix(c, word(at + 16)), d = mix(d, word(at + 24));
  }
  for (; at < size; ++at) a = mix(a, bytes[at]);
  return mix(mix(mix(a, b), c), d);
}

int File::read(uint8_t* pages, int64_t offset, int64_t size) const {
  const int64_t start = offset - offset % page, needed = offset + size - start;
  const int64_t length = (needed + page - 1) / page * page;
  for (int64_t done = 0; done < needed;) {
    const ssize_t count = pread(descriptor, pages + done, length - done, start + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return errno;
    done += count;
    // Only the file's end stops a direct read within a page.
    if (done < needed && (count == 0 || (is_direct && count % page))) return kTruncated;
  }
  if (!is_direct) posix_fadvise(descriptor, start, length, POSIX_FADV_DONTNEED);
  return 0;
}

int File::read_piece(uint8_t* pages, const Piece& piece) const {
  if (const int error = read(pages, piece.offset, piece.size())) return error;
  return digest(pages + piece.offset % page, piece.size()) == piece.digest ? 0 : kDamaged;
}

Readers::Readers(const File& file, int threads, int groups, int max_reads, double bytes_a_second)
    : path_(file.path), file_(file), bytes_a_second_(bytes_a_second), left_(groups) {
  queue_.reserve(max_reads);
  for (int i = 0; i < threads; ++i)
    threads_.emplace_back([this](std::stop_token stop) { work(stop); });
}

void Readers::ask(std::span<const Read> reads) {
  std::unique_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (outstanding_ == 0)
    busy_ += 1 - 2 * now.time_since_epoch().count(), queue_.clear(), claimed_ = 0;
  outstanding_ += reads.size();
  for (Read read : reads) {
    if (bytes_a_second_ > 0)
      read.due = link_free_ =
          std::max(link_free_, now) +
          std::chrono::nanoseconds(int64_t(read.piece.size() * 1e9 / bytes_a_second_));
    ++left_[read.group];
    queue_.push_back(read);
  }
  lock.unlock();
  asked_.notify_one();
}

void Readers::work(std::stop_token stop) {
  const std::stop_callback wake(stop, [this] {
    const std::lock_guard lock(mutex_);
    asked_.notify_all();
  });
  std::unique_lock lock(mutex_);
  for (;;) {
    asked_.wait(lock, [&] { return claimed_ < queue_.size() || stop.stop_requested(); });
    if (stop.stop_requested() || status_ != Status::kOpen) return;
    const Read read = queue_[claimed_++];
    const bool is_more = claimed_ < queue_.size();
    lock.unlock();
    // Each wakes the next, which spares the thread that computes.
    if (is_more) asked_.notify_one();
    if (const int error = file_.read_piece(read.pages, read.piece))
      return report(error, read.piece);
    if (bytes_a_second_ > 0) std::this_thread::sleep_until(read.due);
    lock.lock();
    if (--outstanding_ == 0) busy_ += 2 * Clock::now().time_since_epoch().count() - 1;
    lock.unlock();
    ++finished_reads_;
    if (--left_[read.group] == 0) news.ring();
    lock.lock();
  }
}

void Readers::report(int error, const Piece& piece) {
  const std::string where = " at byte " + std::to_string(piece.offset);
  if (error == File::kTruncated) return fail(Status::kPackChanged, "has been truncated" + where);
  if (error == File::kDamaged)
    return fail(Status::kPackChanged, "has changed since the start" + where);
  fail(Status::kReadFailed,
       "cannot be read" + where + ": " + std::generic_category().message(error));
}

void Readers::fail(Status status, const std::string& what) {
  const std::lock_guard lock(mutex_);
  if (status_ != Status::kOpen) return;
  std::fprintf(stderr, "vllm-hybrid-moe: the pack %s %s.\n", path_.c_str(), what.c_str());
  status_ = status;
  news.ring();
}

Clock::duration Readers::busy_time() const {
  const Clock::rep busy = busy_;
  return Clock::duration(busy >> 1) + (busy & 1) * Clock::now().time_since_epoch();
}

}  // namespace hm
