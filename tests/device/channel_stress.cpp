// Rounds through the real channel, units, teams and watchdog, with random delays on both sides.
// The kernels are stand-ins that carry every input to the output, so any stale word shows.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "handoff.h"
#include "unit.h"
#include "watchdog.h"

using namespace hm;

constexpr int kUnits = 2, kTokens = 3, kLayers = 3, kBlocks = kUnits;

static void dawdle(int one_in) {
  thread_local std::minstd_rand random(std::hash<std::thread::id>{}(std::this_thread::get_id()));
  if (random() % one_in) return;
  if (random() % 8 == 0) return std::this_thread::sleep_for(Microseconds(random() % 200));
  for (int i = random() % 500; i > 0; --i) relax();
}

// With one group and these kernels, y = (x * input_scale + partial) * gate in every column.
static const Kernels kCarrying{
    "carrying",
    [](const Product& product) {
      const int outputs = product.along_groups ? kTileRows : product.count * kTileRows;
      for (int t = 0; t < product.tokens; ++t)
        for (int i = 0; i < outputs; ++i)
          product.out[product.out_offsets[t] + i] += product.x[product.x_offsets[t]].scale;
    },
    nullptr,
    [](const float* values, const float* factors, float gain, ActivationGroup* out) {
      dawdle(8);
      const bool is_whole = std::count(values, values + kGroup, values[0]) == kGroup;
      out->scale = is_whole ? values[0] * (gain == 1 ? factors[0] : gain) : -1;
    },
    [](float*) {},
    nullptr};

int main(int, char** arguments) {
  static Mailbox mailboxes[kUnits];
  static float x[kTokens * kGroup], y[kUnits * kTokens * kGroup], gates[kTokens];
  static float partial[kTokens * kBlocks * 2 * kGroup], scales[kLayers][kGroup];
  static float prices[kTokens];
  static int32_t experts[kTokens], blocks[kTokens];
  static Work work[kTokens];
  static uint8_t plane[1 << 16];
  static const ExpertPlanes expert{{plane, plane, plane}, {{2, 2}, {2, 2}}};
  Channel channel{
      mailboxes, {x, experts, gates, blocks, prices, work, partial, y}, kUnits, kTokens, 1, 1,
      nullptr};
  Layer layers[kLayers];
  for (int i = 0; i < kLayers; ++i)
    scales[i][0] = i + 1, layers[i] = {&expert, scales[i], 1, kBlocks};

  std::vector<std::jthread> units;
  for (int index = 0; index < kUnits; ++index)
    units.emplace_back([&, index] {
      Team team(index + 1);
      const PassShape shape{kTokens, 1, 1, kBlocks, index, kUnits};
      auto runner =
          std::make_unique<InMemory>(kCarrying, team, shape, layers, nullptr, mailboxes[index]);
      Unit(std::move(runner), channel, index).serve(10, 50);
    });
  const Watchdog watchdog(channel, 60'000);

  std::minstd_rand random(1);
  const int rounds = std::atoi(arguments[1]);
  int wrong = 0;
  for (int round = 0; round < rounds; ++round) {
    Ticket ticket{&channel, int(random() % kLayers), int(random() % kTokens + 1)};
    const auto value = [&](int token) { return float(round % 4096 * kTokens + token); };
    for (int t = 0; t < ticket.tokens; ++t) {
      std::fill_n(x + t * kGroup, kGroup, value(t));
      dawdle(8);
      std::fill_n(partial + t * kBlocks * 2 * kGroup, kBlocks * 2 * kGroup, round % 97);
      gates[t] = 2 + round % 3, blocks[t] = kBlocks, work[t] = Work::kFinish;
    }
    if (random() % 2) {
      handoff_post(&ticket);
    } else {  // as a GPU does, with no bell
      for (Mailbox& mailbox : mailboxes)
        mailbox.request.store(make_request(ticket.layer, ticket.tokens), std::memory_order_release);
    }
    dawdle(4);
    handoff_wait(&channel);
    for (int unit = 0; unit < kUnits; ++unit)
      for (int t = 0; t < ticket.tokens; ++t) {
        const float* row = channel.y_of(unit) + t * kGroup;
        const float right = (value(t) * (ticket.layer + 1) + round % 97) * gates[t];
        wrong += std::count(row, row + kGroup, right) != kGroup;
      }
  }
  std::printf("%d rounds, %d wrong, status %d\n", rounds, wrong, int(channel.status()));
  for (Mailbox& mailbox : mailboxes) mailbox.end(Status::kClosed);
}
