// The two hand-offs as host functions, for a device that has no stream memory operations. Like
// those, they look at nothing but the request word. Neither may call a GPU's driver.
#include <span>

#include "channel.h"

namespace hm {

struct Ticket {
  const Channel* channel;
  int32_t layer, tokens;
};

constexpr Microseconds kHandoffSpin{500};

}  // namespace hm

HM_EXPORT void hm_handoff_post(const hm::Ticket* ticket) {
  ticket->channel->post(ticket->layer, ticket->tokens);
}

HM_EXPORT void hm_handoff_wait(const hm::Channel* channel) {
  for (hm::Mailbox& mailbox : std::span(channel->mailboxes, channel->units)) {
    const int64_t since = hm::nanoseconds_now();
    mailbox.answered.wait([&] { return mailbox.request == 0; }, hm::kHandoffSpin);
    mailbox.note_wait(since);
  }
}
