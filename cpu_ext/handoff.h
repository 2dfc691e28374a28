// The two hand-offs as host functions, for a device that has no stream memory operations. Like
// those, they look at nothing but the request word. Neither may call a GPU's driver.
#pragma once

#include "channel.h"

namespace hm {

struct Ticket {
  const Channel* channel;
  int32_t layer, tokens;
};

// The type that a GPU's driver calls.
using HostFunction = void (*)(void* argument);

inline void handoff_post(void* ticket) {
  const auto [channel, layer, tokens] = *static_cast<const Ticket*>(ticket);
  channel->post(layer, tokens);
}

inline void handoff_wait(void* channel) {
  constexpr Microseconds kSpin{500};
  for (Mailbox& mailbox : static_cast<const Channel*>(channel)->all()) {
    const int64_t since = nanoseconds_now();
    mailbox.answered.wait([&] { return mailbox.request == 0; }, kSpin);
    mailbox.note_wait(since);
  }
}

}  // namespace hm
