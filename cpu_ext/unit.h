// A unit answers the requests in one mailbox: no Python on the way, and with its weights in memory
// no lock or allocation either.
#pragma once

#include <memory>
#include <span>

#include "channel.h"
#include "expert_pass.h"
#include "guard.h"

namespace hm {

// Computes rounds, from weights that it knows how to get at.
class Runner {
 public:
  virtual ~Runner() = default;
  // kOpen, or why the round has no result.
  virtual Status run(uint32_t layer, const Round& round, int tokens) = 0;
  // As ExpertPass's.
  virtual int64_t take_unread_bytes() = 0;
};

class InMemory final : public Runner {
 public:
  // `layers` is indexed by the requests. `guard` is that of the file which they map, if any.
  InMemory(const Kernels& kernels, Team& team, const PassShape& shape,
           std::span<const Layer> layers, Guard* guard, Mailbox& mailbox)
      : pass_(kernels, team, shape, mailbox.progress),
        layers_(layers.begin(), layers.end()),
        guard_(guard) {}

  Status run(uint32_t layer, const Round& round, int tokens) override;
  int64_t take_unread_bytes() override { return pass_.take_unread_bytes(); }

 private:
  ExpertPass pass_;
  const std::vector<Layer> layers_;
  Guard* guard_;
};

class Unit {
 public:
  Unit(std::unique_ptr<Runner> runner, const Channel& channel, int index);

  // The pending request, if there is one.
  void answer();
  // Until the channel ends. A GPU cannot ring a bell, so a sleeper also looks after every nap.
  void serve(int spin_us, int nap_us);

 private:
  std::unique_ptr<Runner> runner_;
  Mailbox& mailbox_;
  Round round_;
};

}  // namespace hm
