#include "moe_layer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

namespace hm {
namespace {

constexpr float kLeastStrength = 1e-12f;

// The index of the largest value, the lowest among equals; which is then out of the running.
int take_best(std::span<float> values) {
  const auto best = std::max_element(values.begin(), values.end());
  *best = -INFINITY;
  return best - values.begin();
}

void score(const Router& router, const float* logits, std::span<float> scores) {
  if (router.sigmoid) {
    for (int e = 0; e < router.experts; ++e) scores[e] = 1 / (1 + std::exp(-logits[e]));
    return;
  }
  const float largest = *std::max_element(logits, logits + router.experts);
  float total = 0;
  for (int e = 0; e < router.experts; ++e) total += scores[e] = std::exp(logits[e] - largest);
  for (float& score : scores) score /= total;
}

void close_weak_groups(const Router& router, std::span<float> choice, std::span<float> merits) {
  const int size = router.experts / router.groups;
  for (int g = 0; g < router.groups; ++g) {
    float first = -INFINITY, second = -INFINITY;
    for (float value : choice.subspan(g * size, size))
      second = std::max(second, std::min(first, value)), first = std::max(first, value);
    merits[g] = router.bias ? first + second : first;
  }
  for (int i = 0; i < router.top_groups; ++i) take_best(merits);
  for (int g = 0; g < router.groups; ++g)
    if (merits[g] != -INFINITY) std::fill_n(&choice[g * size], size, -INFINITY);
}

void select_experts(const Router& router, const float* logits, int32_t* experts,
                    std::span<float> gates) {
  thread_local std::vector<float> scores, choice, merits;
  scores.resize(router.experts), merits.resize(router.groups);
  score(router, logits, scores);
  choice = scores;
  for (int e = 0; router.bias && e < router.experts; ++e) choice[e] += router.bias[e];
  if (router.top_groups < router.groups) close_weak_groups(router, choice, merits);
  float total = 0;
  for (float& gate : gates) total += gate = scores[*experts++ = take_best(choice)];
  for (float& gate : gates) gate = (router.renormalise ? gate / total : gate) * router.scale;
}

bool is_expert(const Router& router, int id) { return 0 <= id && id < router.experts; }

struct Pair {
  int index, flags, rank;
  int opposite;  // the rank of its partner: the other expert of its couple
  int expert, partner;
  float share;
};

template <class Visit>
void for_each_pair(const Channel& channel, const uint8_t* flags, int tokens, Visit visit) {
  const int top_k = channel.top_k;
  thread_local std::vector<int> ranks, ranked;
  ranks.resize(top_k), ranked.resize(top_k);
  for (int token = 0; token < tokens; ++token) {
    const float* gates = channel.round.gates + token * top_k;
    const int32_t* experts = channel.round.experts + token * top_k;
    // Gates that are NaN share a rank, which leaves others empty.
    std::ranges::fill(ranked, -1);
    for (int i = 0; i < top_k; ++i) {
      int rank = 0;
      for (int j = 0; j < top_k; ++j)
        rank += gates[j] > gates[i] || (gates[j] == gates[i] && j < i);
      ranks[i] = rank, ranked[rank] = experts[i];
    }
    const float total = std::accumulate(gates, gates + top_k, 0.f);
    for (int i = 0; i < top_k; ++i) {
      const int opposite = top_k - 1 - ranks[i];
      visit(Pair{token * top_k + i, flags[token], ranks[i], opposite, experts[i], ranked[opposite],
                 gates[i] / total});
    }
  }
}

float weighted(float share, const float* weights, int expert) {
  return weights ? share * weights[expert] : share;
}

int width(const CpuMoELayer& layer, const Pair& pair) {
  const Rule& rule = layer.rule;
  int blocks = layer.blocks;
  if (pair.flags & kFirst) return blocks;
  const float worth = weighted(pair.share, rule.width_weights, pair.expert);
  for (float least : std::span(rule.width_thresholds, rule.width_count)) blocks -= worth < least;
  if (!rule.tiers || !is_expert(layer.router, pair.partner)) return blocks;
  const size_t experts = layer.router.experts;
  const size_t row = (pair.rank > pair.opposite) * experts + pair.expert;
  return std::min(blocks, (layer.blocks * (2 - rule.tiers[row * experts + pair.partner]) + 1) / 2);
}

struct Counts {
  int64_t *tokens, *critical, *uses, *blocks, *critical_blocks, *couples;

  Counts(int64_t* all, size_t experts)
      : tokens(all),
        critical(tokens + 2),
        uses(critical + 2),
        blocks(uses + experts),
        critical_blocks(blocks + experts),
        couples(critical_blocks + experts) {}
};

void count(const CpuMoELayer& layer, const Pair& pair, int blocks, bool critical) {
  const size_t experts = layer.router.experts;
  const Counts counts(layer.counts, experts);
  counts.critical[bool(pair.flags & kDecode)] += critical && blocks;
  counts.uses[pair.expert] += 1;
  counts.blocks[pair.expert] += blocks;
  counts.critical_blocks[pair.expert] += critical * blocks;
  if (pair.rank <= pair.opposite && is_expert(layer.router, pair.partner))
    counts.couples[pair.expert * experts + pair.partner] += 1;
}

void make_plan(const CpuMoELayer& layer, const uint8_t* flags, int tokens) {
  const Rule& rule = layer.rule;
  const Channel& channel = *layer.channel;
  const Round& round = channel.round;
  struct Mean {
    float sum, count;
  };
  std::vector<Mean> means(rule.token_averaged ? 2 * channel.top_k : 0);
  const auto mean = [&](const Pair& pair) -> Mean& {
    return means[2 * pair.rank + !(pair.flags & kDecode)];
  };
  if (rule.token_averaged)
    for_each_pair(channel, flags, tokens, [&](const Pair& pair) {
      if (!(pair.flags & kPadding)) mean(pair).sum += pair.share, mean(pair).count += 1;
    });

  const Counts counts(layer.counts, layer.router.experts);
  for (int token = 0; token < tokens; ++token)
    counts.tokens[bool(flags[token] & kDecode)] += !(flags[token] & kPadding);

  for_each_pair(channel, flags, tokens, [&](const Pair& pair) {
    round.blocks[pair.index] = 0, round.work[pair.index] = Work::kSkip;
    round.prices[pair.index] = 0;
    if (pair.flags & kPadding || !is_expert(layer.router, pair.expert)) return;
    const float judged = rule.token_averaged ? mean(pair).sum / mean(pair).count : pair.share;
    const float threshold = pair.flags & kDecode ? rule.decode_threshold : rule.prefill_threshold;
    const int discount = pair.flags & kFast && pair.flags & kDecode ? kFastDiscount : 1;
    const auto worth = [&](float share) {
      return weighted(share, rule.precision_weights, pair.expert) / discount;
    };
    const int strongest = rule.count < channel.top_k ? rule.count / discount : rule.count;
    const bool critical =
        pair.flags & kFirst || pair.rank < strongest || worth(judged) >= threshold;
    const int blocks = round.blocks[pair.index] = width(layer, pair);
    if (blocks) round.work[pair.index] = critical ? Work::kFull : Work::kBase;
    if (rule.price > 0 && critical && (pair.flags & (kFirst | kDecode)) == kDecode) {
      const float strength = worth(pair.share) * channel.top_k;
      round.prices[pair.index] = rule.price / std::max(strength * strength, kLeastStrength);
    }
    count(layer, pair, blocks, critical);
  });
}

// choose(token, experts, gates) writes a token's top-k.
template <class Choose>
Status run(const CpuMoELayer& layer, const float* x, const uint8_t* flags, float* y, int tokens,
           Choose choose) {
  const Channel& channel = *layer.channel;
  const Round& round = channel.round;
  const size_t top_k = channel.top_k, row = channel.row_floats(), hidden = layer.hidden;
  for (int first = 0; first < tokens; first += channel.max_num_tokens) {
    const int count = std::min(channel.max_num_tokens, tokens - first);
    for (int t = 0; t < count; ++t) {
      std::copy_n(x + (first + t) * hidden, hidden, round.x + t * row);
      choose(first + t, round.experts + t * top_k, std::span(round.gates + t * top_k, top_k));
    }
    make_plan(layer, flags + first, count);
    channel.post(layer.index, count);
    if (const Status status = channel.collect(count); status != Status::kOpen) return status;
    for (int t = 0; t < count; ++t)
      std::copy_n(round.y + t * row, hidden, y + (first + t) * hidden);
  }
  return Status::kOpen;
}

}  // namespace

Status CpuMoELayer::forward(const float* x, const float* logits, const uint8_t* flags, float* y,
                            int tokens) const {
  return run(*this, x, flags, y, tokens, [&](size_t token, int32_t* ids, std::span<float> gates) {
    select_experts(router, logits + token * router.experts, ids, gates);
  });
}

Status CpuMoELayer::routed(const float* x, const int32_t* experts, const float* chosen_gates,
                           const uint8_t* flags, float* y, int tokens) const {
  return run(*this, x, flags, y, tokens, [&](size_t token, int32_t* ids, std::span<float> gates) {
    std::copy_n(experts + token * gates.size(), gates.size(), ids);
    std::copy_n(chosen_gates + token * gates.size(), gates.size(), gates.begin());
  });
}

}  // namespace hm
