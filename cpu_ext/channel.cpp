#include "channel.h"

#include <algorithm>
#include <span>
#include <utility>

#include "unit.h"

namespace hm {

// A caller that spins through a long round takes a core from the units.
constexpr Microseconds kCallerSpin{50};

void Mailbox::start_request() { started = nanoseconds_now(); }

void Mailbox::finish_request() {
  const int64_t now = nanoseconds_now();
  const uint64_t number = rounds;
  recent[number % kRecentRounds] = {uint32_t(number), request, std::exchange(posted, 0),
                                    started,          now,     0};
  busy_nanoseconds += now - started;
  rounds = number + 1;
  release();
}

void Mailbox::note_wait(int64_t since) {
  const int64_t now = nanoseconds_now();
  waited_nanoseconds += now - since;
  if (status == Status::kOpen) recent[(rounds - 1) % kRecentRounds].collected = now;
}

void Channel::post(int layer, int tokens) const {
  const int64_t now = nanoseconds_now();
  for (Mailbox& mailbox : std::span(mailboxes, units)) {
    mailbox.posted = now;
    mailbox.request = make_request(layer, tokens);
    mailbox.asked.ring();
  }
  if (inline_unit) inline_unit->answer();
}

Status Channel::collect(int tokens) const {
  for (Mailbox& mailbox : std::span(mailboxes, units)) {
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
  for (const Mailbox& mailbox : std::span(mailboxes, units))
    if (const Status status = mailbox.status; status != Status::kOpen) return status;
  return Status::kOpen;
}

}  // namespace hm

HM_EXPORT void hm_channel_post(const hm::Channel* channel, int layer, int tokens) {
  channel->post(layer, tokens);
}

HM_EXPORT hm::Status hm_channel_collect(const hm::Channel* channel, int tokens) {
  return channel->collect(tokens);
}

HM_EXPORT hm::Status hm_channel_status(const hm::Channel* channel) { return channel->status(); }

HM_EXPORT void hm_channel_wake(const hm::Channel* channel) {
  for (hm::Mailbox& mailbox : std::span(channel->mailboxes, channel->units)) mailbox.asked.ring();
}

HM_EXPORT void hm_channel_make_vital(const hm::Channel* channel) {
  for (hm::Mailbox& mailbox : std::span(channel->mailboxes, channel->units))
    mailbox.is_vital = true;
}

HM_EXPORT void hm_channel_end(const hm::Channel* channel, hm::Status why) {
  // An earlier cause may not have reached every mailbox yet.
  if (const hm::Status first = channel->status(); first != hm::Status::kOpen) why = first;
  for (hm::Mailbox& mailbox : std::span(channel->mailboxes, channel->units)) mailbox.end(why);
}

// The request, or 0 if none came in time. A GPU rings no bell, so a sleeper looks every `nap`.
HM_EXPORT uint32_t hm_mailbox_take(hm::Mailbox* mailbox, int spin_microseconds,
                                   int nap_microseconds, int patience_milliseconds) {
  const auto has_ended = [&] { return mailbox->status != hm::Status::kOpen; };
  const auto deadline = hm::Clock::now() + std::chrono::milliseconds(patience_milliseconds);
  const auto is_ready = [&] {
    return mailbox->request != 0 || has_ended() || hm::Clock::now() >= deadline;
  };
  const auto nap = std::min(nap_microseconds, patience_milliseconds * 1000);
  mailbox->asked.wait(is_ready, hm::Microseconds(spin_microseconds), hm::Microseconds(nap));
  const uint32_t request = has_ended() ? 0 : mailbox->request.load();
  if (request != 0) mailbox->start_request();
  return request;
}

HM_EXPORT void hm_mailbox_answer(hm::Mailbox* mailbox) {
  ++mailbox->progress;
  mailbox->finish_request();
}

// Its unit may have been killed at any point: asleep, or between its answer and the bell.
HM_EXPORT void hm_mailbox_note_restart(hm::Mailbox* mailbox) {
  ++mailbox->restarts;
  mailbox->asked.forget_sleeper();
  mailbox->answered.ring();
}
