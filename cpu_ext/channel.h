// The mailboxes between a device and its units, in memory that all of them map.
#pragma once

#include <span>

#include "formats.h"
#include "waiting.h"

namespace hm {

// Anything but kOpen is final, and voids the round in flight.
enum class Status : uint32_t {
  kOpen,
  kClosed,
  kBadPlan,
  kStalled,
  kLost,
  kReadFailed,
  kPackChanged
};

constexpr int kTokenBits = 16;
constexpr uint32_t make_request(int layer, int tokens) { return layer << kTokenBits | tokens; }

// Nanoseconds of CLOCK_MONOTONIC. The first and last are 0 where a GPU works the mailbox itself.
struct RoundTimes {
  uint32_t number;
  uint16_t tokens, layer;
  int64_t posted, started, ended, collected;
};
constexpr int kRecentRounds = 4096;

// The device fills the round's buffers, writes a request, and waits until the word is 0 again.
// That takes no counter, so a captured GPU graph can replay it.
struct Mailbox {
  alignas(64) std::atomic<uint32_t> request;
  std::atomic<Status> status;
  Bell asked, answered;
  int64_t posted;
  std::atomic<int64_t> waited_ns;
  alignas(64) std::atomic<uint32_t> progress;
  // Other processes would go on with a failed round's result, so the watchdog ends this one.
  std::atomic<bool> is_vital;
  // How long the watchdog has seen a request and no progress.
  std::atomic<uint32_t> silent_ms;
  std::atomic<uint32_t> restarts;
  std::atomic<uint64_t> rounds;
  std::atomic<int64_t> busy_ns, unread_bytes;
  int64_t started;
  // Written by the unit, for anybody to read. The first ten are those of scheduler.h.
  alignas(64) std::atomic<uint64_t> counters[16];
  RoundTimes recent[kRecentRounds];

  // The unit calls these around its work.
  void start_request();
  void finish_request();
  // The device calls this when it has its answer.
  void note_wait(int64_t since);

  void release() {
    request = 0;
    answered.ring();
  }
  // A device sees no status, so it stays parked until the watchdog has decided what to do.
  void end(Status why) {
    Status open = Status::kOpen;
    status.compare_exchange_strong(open, why);
    answered.ring();
    asked.ring();
  }
};

class Unit;

// One process's view of a channel.
struct Channel {
  Mailbox* mailboxes;
  Round round;  // y is [unit][max_num_tokens]
  int32_t units, max_num_tokens, top_k, groups;
  // A unit with no thread of its own: `post` does its work.
  Unit* inline_unit;

  size_t row_floats() const { return size_t(groups) * kGroup; }
  float* y_of(int unit) const { return round.y + size_t(unit) * max_num_tokens * row_floats(); }
  std::span<Mailbox> all() const { return {mailboxes, size_t(units)}; }

  void post(int layer, int tokens) const;
  // Waits for every unit, and sums their results into the first one's.
  Status collect(int tokens) const;
  Status status() const;
  // Sets sleeping units spinning, ahead of requests from a device that cannot wake them.
  void wake() const;
  void end(Status why) const;

  // For a unit in Python. The request, or 0 if none came in time.
  uint32_t take(int unit, int spin_us, int nap_us, int patience_ms) const;
  // Once the unit's y holds the result of the request that it took.
  void answer(int unit) const { mailboxes[unit].finish_request(); }
  // Between the end of one unit and the start of the next.
  void note_restart(int unit) const;
};

}  // namespace hm
