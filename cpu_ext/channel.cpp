#include "channel.h"

#include <algorithm>
#include <utility>

#include "unit.h"

namespace hm {

// A caller that spins through a long round takes a core from the units.
constexpr Microseconds kCallerSpin{50};

void Mailbox::start_request() { started = nanoseconds_now(); }

void Mailbox::finish_request() {
  ++progress;
  const int64_t now = nanoseconds_now();
  const uint64_t number = rounds;
  const uint16_t tokens = request, layer = request >> kTokenBits;
  recent[number % kRecentRounds] = {uint32_t(number), tokens, layer, std::exchange(posted, 0),
                                    started,          now,    0};
  busy_ns += now - started;
  rounds = number + 1;
  release();
}

void Mailbox::note_wait(int64_t since) {
  const int64_t now = nanoseconds_now();
  waited_ns += now - since;
  if (status == Status::kOpen) recent[(rounds - 1) % kRecentRounds].collected = now;
}

void Channel::post(int layer, int tokens) const {
  const int64_t now = nanoseconds_now();
  for (Mailbox& mailbox : all()) {
    mailbox.posted = now;
    mailbox.request = make_request(layer, tokens);
    mailbox.asked.ring();
  }
  if (inline_unit) inline_unit->answer();
}

Status Channel::collect(int tokens) const {
  for (Mailbox& mailbox : all()) {
    // An inline unit has already done its work, on the caller's time.
    const int64_t since = inline_unit ? mailbox.started : nanoseconds_now();
    mailbox.answered.wait([&] { return mailbox.request == 0 || mailbox.status != Status::kOpen; },
                          kCallerSpin);
    mailbox.note_wait(since);
  }
  for (int unit = 1; unit < units; ++unit) {
    const float* share = y_of(unit);
    for (size_t i = 0; i < tokens * row_floats(); ++i) round.y[i] += share[i];
  }
  return status();
}

Status Channel::status() const {
  for (const Mailbox& mailbox : all())
    if (const Status status = mailbox.status; status != Status::kOpen) return status;
  return Status::kOpen;
}

void Channel::wake() const {
  for (Mailbox& mailbox : all()) mailbox.asked.ring();
}

void Channel::end(Status why) const {
  // An earlier cause may not have reached every mailbox yet.
  if (const Status first = status(); first != Status::kOpen) why = first;
  for (Mailbox& mailbox : all()) mailbox.end(why);
}

// A GPU rings no bell, so a sleeper looks after every nap.
uint32_t Channel::take(int unit, int spin_us, int nap_us, int patience_ms) const {
  Mailbox& mailbox = mailboxes[unit];
  const auto has_ended = [&] { return mailbox.status != Status::kOpen; };
  const auto deadline = Clock::now() + std::chrono::milliseconds(patience_ms);
  const auto is_ready = [&] {
    return mailbox.request != 0 || has_ended() || Clock::now() >= deadline;
  };
  const Microseconds nap(std::min(nap_us, patience_ms * 1000));
  mailbox.asked.wait(is_ready, Microseconds(spin_us), nap);
  const uint32_t request = has_ended() ? 0 : mailbox.request.load();
  if (request != 0) mailbox.start_request();
  return request;
}

// The unit may have been killed at any point: asleep, or between its answer and the bell.
void Channel::note_restart(int unit) const {
  ++mailboxes[unit].restarts;
  mailboxes[unit].asked.forget_sleeper();
  mailboxes[unit].answered.ring();
}

}  // namespace hm
