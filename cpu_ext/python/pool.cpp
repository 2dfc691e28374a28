// The channel, and all that works on either side of it.
#include "disk/scheduler.h"
#include "handoff.h"
#include "python/names.h"
#include "watchdog.h"

namespace hm::python {
namespace {

struct Callback {
  HostFunction function;
};

std::shared_ptr<Watchdog> start_watchdog(nb::pointer_and_handle<Channel> channel, int patience_ms) {
  return owned<Watchdog>(channel.h, *channel.p, patience_ms);
}

// With a `stream`, the weights are on disk.
std::shared_ptr<Unit> make_unit(const Kernels& kernels, Team& team, const PassShape& shape,
                                const std::vector<Layer>& layers, const Channel& channel, int index,
                                Guard* guard, const Stream* stream, nb::handle keeping) {
  Mailbox& mailbox = channel.mailboxes[index];
  auto runner = without_gil([&]() -> std::unique_ptr<Runner> {
    if (stream) return std::make_unique<Scheduler>(kernels, team, shape, layers, *stream, mailbox);
    return std::make_unique<InMemory>(kernels, team, shape, layers, guard, mailbox);
  });
  return owned<Unit>(keeping, std::move(runner), channel, index);
}

}  // namespace

void bind_pool(nb::module_& module) {
  HM_CONSTANTS(module, kTokenBits);
  HM_ENUM(module, Status, kOpen, kClosed, kBadPlan, kStalled, kLost, kReadFailed, kPackChanged);
  HM_DTYPE(module, RoundTimes, number, tokens, layer, posted, started, ended, collected);
  HM_DTYPE(module, Mailbox, request, waited_ns, progress, is_vital, silent_ms, restarts, rounds,
           busy_ns, unread_bytes, counters, recent);
  HM_STRUCT(module, Channel, mailboxes, round, units, max_num_tokens, top_k, groups, inline_unit)
      .def("post", unlocked(&Channel::post))
      .def("collect", unlocked(&Channel::collect))
      .def("status", &Channel::status)
      .def("wake", unlocked(&Channel::wake))
      .def("end", unlocked(&Channel::end))
      .def("take", unlocked(&Channel::take), "unit"_a, "spin_us"_a, "nap_us"_a, "patience_ms"_a)
      .def("answer", unlocked(&Channel::answer))
      .def("note_restart", unlocked(&Channel::note_restart))
      .def("start_watchdog", start_watchdog, "patience_ms"_a);
  nb::class_<Watchdog>(module, "Watchdog");

  HM_STRUCT(module, Ticket, channel, layer, tokens);
  nb::class_<Callback>(module, "HostFunction")
      .def_prop_ro("address", [](Callback self) { return uintptr_t(self.function); })
      .def("__call__", unlocked(+[](Callback self, void* argument) { self.function(argument); }));
  module.attr("HANDOFF_POST") = Callback{handoff_post};
  module.attr("HANDOFF_WAIT") = Callback{handoff_wait};

  nb::class_<Team>(module, "Team").def("pin", unlocked(&Team::pin));
  module.def("start_team", [](int threads) { return owned<Team>({}, threads); });
  module.def("bind_memory", unlocked(bind_memory));

  nb::class_<Unit>(module, "Unit").def("serve", unlocked(&Unit::serve), "spin_us"_a, "nap_us"_a);
  module.def("make_unit", make_unit, "kernels"_a, "team"_a, "shape"_a, "layers"_a, "channel"_a,
             "index"_a, "guard"_a.none(), "stream"_a.none(), "keeping"_a);
}

}  // namespace hm::python
