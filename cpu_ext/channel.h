// The mailboxes between a device and its units, in memory that all of them map.
#pragma once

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

// The device fills the round's buffers, writes a request, and waits until the word is 0 again.
// That takes no counter, so a captured GPU graph can replay it.
struct Mailbox {
  alignas(64) std::atomic<uint32_t> request;
  std::atomic<Status> status;
  Bell asked, answered;
  alignas(64) std::atomic<uint32_t> progress;
  // Other processes would go on with a failed round's result, so the watchdog ends this one.
  std::atomic<bool> is_vital;
  // Written by the unit, for anybody to read. The first ten are those of scheduler.h.
  alignas(64) std::atomic<uint64_t> counters[16];

  void finish_request() {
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
static_assert(sizeof(Mailbox) == 256);

constexpr int kTokenBits = 16;
constexpr uint32_t make_request(int layer, int tokens) { return layer << kTokenBits | tokens; }

class Unit;

// One process's view of a channel.
struct Channel {
  Mailbox* mailboxes;
  Round round;  // y is [unit][most_tokens]
  int32_t units, most_tokens, top_k, groups;
  // A unit with no thread of its own: `post` does its work.
  Unit* inline_unit;

  size_t row_floats() const { return size_t(groups) * kGroup; }
  float* y_of(int unit) const { return round.y + size_t(unit) * most_tokens * row_floats(); }

  void post(int layer, int tokens) const;
  // Waits for every unit, and sums their results into the first one's.
  Status collect(int tokens) const;
  Status status() const;
};

}  // namespace hm
