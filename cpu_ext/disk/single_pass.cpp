#include "single_pass.h"

#include <algorithm>
#include <utility>

namespace hm {
namespace {

constexpr int kMaxRows = 256;
// Less copying than this is not worth waking a helper for.
constexpr size_t kFloatsForEachTask = 1 << 15;

PassShape one_pair_a_row(PassShape shape) {
  shape.max_num_tokens = std::min(shape.max_num_tokens, kMaxRows), shape.top_k = 1;
  return shape;
}

}  // namespace

SinglePass::SinglePass(const Kernels& kernels, Team& team, const PassShape& shape,
                       std::atomic<uint32_t>& progress)
    : team_(team),
      shape_(shape),
      rows_(one_pair_a_row(shape).max_num_tokens),
      hidden_(size_t(shape.groups) * kGroup),
      partial_floats_(size_t(shape.max_blocks) * 2 * kGroup),
      pass_(kernels, team, one_pair_a_row(shape), progress),
      x_(rows_ * hidden_),
      y_(rows_ * hidden_),
      gates_(rows_),
      prices_(rows_),
      partial_(rows_ * partial_floats_),
      experts_(rows_),
      blocks_(rows_),
      work_(rows_),
      sums_(shape.max_num_tokens * hidden_) {}

template <class Body>
void SinglePass::share_columns(size_t rows, const Body& body) {
  const int tasks = std::clamp<int>(rows * hidden_ / kFloatsForEachTask, 1,
                                    std::min(team_.size(), shape_.groups));
  team_.run(tasks, [&](int task, int) {
    const int first = shape_.groups * task / tasks, end = shape_.groups * (task + 1) / tasks;
    body(size_t(first) * kGroup, size_t(end - first) * kGroup);
  });
}

void SinglePass::gather(const Round& round, std::span<const int32_t> pairs) {
  for (size_t row = 0; row < pairs.size(); ++row) {
    const size_t pair = pairs[row];
    experts_[row] = round.experts[pair], gates_[row] = round.gates[pair];
    blocks_[row] = round.blocks[pair], work_[row] = round.work[pair];
    prices_[row] = round.prices[pair];
    if (work_[row] == Work::kFinish)
      std::copy_n(round.partial + pair * partial_floats_, partial_floats_,
                  &partial_[row * partial_floats_]);
  }
  share_columns(pairs.size(), [&](size_t first, size_t count) {
    for (size_t row = 0; row < pairs.size(); ++row)
      std::copy_n(round.x + pairs[row] / shape_.top_k * hidden_ + first, count,
                  &x_[row * hidden_ + first]);
  });
}

bool SinglePass::add(const Layer& layer, const Round& round, std::span<const int32_t> pairs) {
  Round own = round;
  own.x = x_.data(), own.y = y_.data(), own.gates = gates_.data(), own.partial = partial_.data();
  own.experts = experts_.data(), own.blocks = blocks_.data(), own.work = work_.data();
  own.prices = prices_.data();
  while (!pairs.empty()) {
    const auto some = pairs.first(std::min(pairs.size(), rows_));
    pairs = pairs.subspan(some.size());
    gather(round, some);
    if (!pass_.run(layer, own, some.size())) return false;
    share_columns(some.size(), [&](size_t first, size_t count) {
      for (size_t row = 0; row < some.size(); ++row) {
        double* sums = &sums_[some[row] / shape_.top_k * hidden_ + first];
        const float* y = &y_[row * hidden_ + first];
        for (size_t i = 0; i < count; ++i) sums[i] += y[i];
      }
    });
  }
  return true;
}

void SinglePass::finish(const Round& round, int tokens) {
  share_columns(tokens, [&](size_t first, size_t count) {
    for (size_t start = first; start < tokens * hidden_; start += hidden_)
      for (size_t i = start; i < start + count; ++i) round.y[i] = std::exchange(sums_[i], 0.);
  });
}

}  // namespace hm
