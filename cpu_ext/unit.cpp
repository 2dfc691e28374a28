#include "unit.h"

#include <cstdio>

namespace hm {

Status InMemory::run(uint32_t layer, const Round& round, int tokens) {
  if (guard_) guard_->enter();
  const bool fits = layer < layers_.size() && pass_.run(layers_[layer], round, tokens);
  if (guard_ && !guard_->leave()) {
    std::fputs(guard_->complaint, stderr);
    return Status::kPackChanged;
  }
  return fits ? Status::kOpen : Status::kBadPlan;
}

Unit::Unit(std::unique_ptr<Runner> runner, const Channel& channel, int index)
    : runner_(std::move(runner)), mailbox_(channel.mailboxes[index]), round_(channel.round) {
  round_.y = channel.y_of(index);
}

void Unit::answer() {
  const uint32_t request = mailbox_.request;
  if (request == 0) return;
  mailbox_.start_request();
  const uint32_t layer = request >> kTokenBits, tokens = request & ((1 << kTokenBits) - 1);
  if (const Status status = runner_->run(layer, round_, tokens); status != Status::kOpen)
    return mailbox_.end(status);
  mailbox_.unread_bytes += runner_->take_unread_bytes();
  mailbox_.finish_request();
}

void Unit::serve(int spin_us, int nap_us) {
  const Microseconds spin(spin_us), nap(nap_us);
  const auto has_ended = [this] { return mailbox_.status != Status::kOpen; };
  for (;; answer()) {
    mailbox_.asked.wait([&] { return mailbox_.request != 0 || has_ended(); }, spin, nap);
    if (has_ended()) return;
  }
}

}  // namespace hm
