#include "unit.h"

namespace hm {

Unit::Unit(const Kernels& kernels, Team& team, const PassShape& shape,
           std::span<const Layer> layers, const Channel& channel, int index)
    : pass_(kernels, team, shape),
      layers_(layers),
      mailbox_(channel.mailboxes[index]),
      round_(channel.round) {
  round_.y = channel.y_of(index);
  pass_.report_progress_to(&mailbox_.progress);
}

void Unit::answer() {
  const uint32_t request = mailbox_.request;
  if (request == 0) return;
  mailbox_.start_request();
  const uint32_t layer = request >> kTokenBits, tokens = request & ((1 << kTokenBits) - 1);
  if (layer >= layers_.size() || !pass_.run(layers_[layer], round_, tokens))
    return mailbox_.end(Status::kBadPlan);
  ++mailbox_.progress;
  mailbox_.finish_request();
}

void Unit::serve(Microseconds spin, Microseconds nap) {
  const auto has_ended = [this] { return mailbox_.status != Status::kOpen; };
  for (;; answer()) {
    mailbox_.asked.wait([&] { return mailbox_.request != 0 || has_ended(); }, spin, nap);
    if (has_ended()) return;
  }
}

}  // namespace hm

HM_EXPORT hm::Unit* hm_unit_create(const hm::Kernels* kernels, hm::Team* team,
                                   const hm::PassShape* shape, const hm::Layer* layers,
                                   int layer_count, const hm::Channel* channel, int index) try {
  return new hm::Unit(*kernels, *team, *shape, {layers, size_t(layer_count)}, *channel, index);
} catch (const std::bad_alloc&) {
  return nullptr;
}

HM_EXPORT void hm_unit_destroy(hm::Unit* unit) { delete unit; }

HM_EXPORT void hm_unit_serve(hm::Unit* unit, int spin_microseconds, int nap_microseconds) {
  unit->serve(hm::Microseconds(spin_microseconds), hm::Microseconds(nap_microseconds));
}

HM_EXPORT size_t hm_unit_scratch_bytes(const hm::Unit* unit) { return unit->scratch_bytes(); }
