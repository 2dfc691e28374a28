#include "expert_pass.h"

#include <algorithm>

#include "activation.h"

namespace hm {
namespace {

constexpr int kBatchTokens = 64;
// Rows are a cache line longer than they need be, so that they do not share cache sets.
constexpr int kRowPadding = 16;
constexpr int kGateUpStride = 2 * kGroup + kRowPadding;
constexpr int kGateUpFloats = kBatchTokens * kGateUpStride;
// With fewer batches than this for each thread, threads share a batch by row tiles.
constexpr int kBatchesForEachThread = 4;
constexpr int kGroupsForEachTask = 128;

// A thread's workspace holds gate/up results first, and sums of the down projection after.
size_t workspace_floats(const PassShape& shape) {
  return std::max<size_t>(kBatchesForEachThread * kGateUpFloats,
                          size_t(shape.max_num_tokens) * (kGroup + kRowPadding));
}

size_t max_pairs(const PassShape& shape) { return size_t(shape.max_num_tokens) * shape.top_k; }

int ceiling(int size, int step) { return (size + step - 1) / step; }

}  // namespace

ExpertPass::ExpertPass(const Kernels& kernels, Team& team, const PassShape& shape,
                       std::atomic<uint32_t>& progress)
    : kernels_(kernels),
      team_(team),
      shape_(shape),
      progress_(progress),
      pairs_(std::make_unique<uint64_t[]>(max_pairs(shape))),
      batches_(std::make_unique<Batch[]>(max_pairs(shape) * shape.max_blocks)),
      input_offsets_(std::make_unique<int32_t[]>(max_pairs(shape))),
      counting_(std::make_unique<int32_t[]>(kBatchTokens)),
      gate_up_offsets_(std::make_unique<int32_t[]>(kBatchTokens)),
      sum_offsets_(std::make_unique<int32_t[]>(max_pairs(shape))),
      inputs_(std::make_unique<ActivationChunks[]>(size_t(shape.max_num_tokens) * shape.groups)),
      neurons_(std::make_unique<ActivationChunks[]>(max_pairs(shape) * shape.max_blocks)),
      workspace_(std::make_unique<float[]>(workspace_floats(shape) * team.size() + kRowPadding)),
      parts_left_(std::make_unique<std::atomic<int>[]>(kBatchesForEachThread * team.size())) {
  for (int i = 0; i < kBatchTokens; ++i) counting_[i] = i, gate_up_offsets_[i] = i * kGateUpStride;
}

bool ExpertPass::run(const Layer& layer, const Round& round, int tokens) {
  layer_ = layer, round_ = round;
  view_ = LayerView(kernels_, layer_, shape_.groups);
  if (tokens < 0 || tokens > shape_.max_num_tokens || !sort_pairs(tokens)) return false;
  make_batches();
  if (batch_count_ == 0) {
    std::fill_n(round_.y, size_t(tokens) * shape_.groups * kGroup, 0.f);
    return true;
  }
  quantise_inputs(tokens);
  run_gate_up();
  run_down(tokens);
  return true;
}

float* ExpertPass::workspace(int thread) const {
  const size_t to_cache_line = -reinterpret_cast<uintptr_t>(workspace_.get()) % 64 / sizeof(float);
  return workspace_.get() + to_cache_line + thread * workspace_floats(shape_);
}

template <class Body>
void ExpertPass::share_out(int tasks, const Body& body) {
  team_.run(tasks, [&](int task, int thread) {
    if (thread == 0) progress_.fetch_add(1, std::memory_order_relaxed);
    body(task, thread);
  });
}

// By expert, then work, then widest first: the pairs that run a block are a prefix of their run.
bool ExpertPass::sort_pairs(int tokens) {
  pair_count_ = 0;
  for (int pair = 0; pair < tokens * shape_.top_k; ++pair) {
    const Work work = view_.possible(round_.work[pair]);
    if (work == Work::kSkip) continue;
    const int expert = round_.experts[pair], blocks = round_.blocks[pair];
    if (work > Work::kFinish || expert < 0 || expert >= layer_.expert_count || blocks < 0 ||
        blocks > layer_.blocks)
      return false;
    pairs_[pair_count_++] = uint64_t(expert) << 48 | uint64_t(work) << 44 |
                            uint64_t(layer_.blocks - blocks) << 32 | pair;
  }
  std::sort(pairs_.get(), pairs_.get() + pair_count_);
  return true;
}

void ExpertPass::make_batches() {
  const auto width = [&](int i) { return layer_.blocks - int(pairs_[i] >> 32 & 0xfff); };
  batch_count_ = 0;
  for (int first = 0, end = 0; first < pair_count_; first = end) {
    const int expert = pairs_[first] >> 48;
    while (end < pair_count_ && int(pairs_[end] >> 48) == expert) ++end;
    // Block by block, so that a base read for one precision is still cached for the next.
    for (int block = 0; block < layer_.blocks; ++block) {
      if ((expert + block) % shape_.shards != shape_.shard) continue;
      for (int i = first; i < end;) {
        int count = 0;
        while (i + count < end && count < kBatchTokens &&
               pairs_[i + count] >> 44 == pairs_[i] >> 44 && width(i + count) > block)
          ++count;
        if (count) batches_[batch_count_++] = {expert, block, i, count, Work(pairs_[i] >> 44 & 3)};
        i += std::max(count, 1);
      }
    }
  }
  for (int i = 0; i < pair_count_; ++i)
    input_offsets_[i] = uint32_t(pairs_[i]) / shape_.top_k * shape_.groups;
}

void ExpertPass::quantise_inputs(int tokens) {
  const int groups = tokens * shape_.groups;
  share_out(ceiling(groups, kGroupsForEachTask), [&](int task, int) {
    const int first = task * kGroupsForEachTask;
    for (int g = first; g < std::min(groups, first + kGroupsForEachTask); ++g)
      view_.quantise(round_.x + size_t(g) * kGroup, layer_.input_scale + g % shape_.groups * kGroup,
                     1.f, inputs_.get(), g);
  });
}

Tiles ExpertPass::tiles(const Batch& batch, Projection projection, int first_tile) const {
  return view_.tiles(batch.expert, batch.block, projection, batch.work, first_tile);
}

void ExpertPass::multiply_gate_up(const Batch& batch, int row_tile, float* gate_up,
                                  const Tiles& next) {
  float* out = gate_up + row_tile * kTileRows;
  for (int i = 0; i < batch.count; ++i) {
    const size_t block =
        size_t(uint32_t(pairs_[batch.first + i])) * shape_.max_blocks + batch.block;
    if (batch.work == Work::kFinish)
      std::copy_n(round_.partial + block * 2 * kGroup + row_tile * kTileRows, kTileRows,
                  out + i * kGateUpStride);
    else
      std::fill_n(out + i * kGateUpStride, kTileRows, 0.f);
  }
  view_.multiply({tiles(batch, kGateUp, row_tile * shape_.groups), shape_.groups, true, batch.count,
                  nullptr, &input_offsets_[batch.first], out, gate_up_offsets_.get(), next},
                 inputs_.get(), 0);
}

// The pair's gate goes into the neurons' scale, so the down product is already weighted.
void ExpertPass::activate(const Batch& batch, float* gate_up) {
  const ActivationSpec& activation_spec = layer_.activation_spec;
  const float* biases = view_.gate_up_biases(batch.expert, batch.block);
  for (int i = 0; i < batch.count; ++i, gate_up += kGateUpStride) {
    const float gate = round_.gates[uint32_t(pairs_[batch.first + i])];
    activate_block(kernels_, activation_spec, gate, biases, gate_up);
    view_.quantise(gate_up, gate_up + kGroup, activation_spec.gate_on_input ? 1.f : gate,
                   neurons_.get(), size_t(batch.block) * pair_count_ + batch.first + i);
  }
}

void ExpertPass::run_gate_up() {
  const int row_tiles = view_.gate_up_row_tiles();
  const auto rows_after = [&](const Batch& batch, int row_tile) {
    return tiles(batch, kGateUp, (row_tile + 1) * shape_.groups);
  };
  if (batch_count_ >= kBatchesForEachThread * team_.size())
    return share_out(batch_count_, [&](int task, int thread) {
      const Batch& batch = batches_[task];
      const Batch& likely_next = batches_[std::min(task + team_.size(), batch_count_ - 1)];
      float* gate_up = workspace(thread);
      for (int tile = 0; tile < row_tiles; ++tile)
        multiply_gate_up(
            batch, tile, gate_up,
            tile + 1 < row_tiles ? rows_after(batch, tile) : tiles(likely_next, kGateUp, 0));
      activate(batch, gate_up);
    });

  for (int i = 0; i < batch_count_; ++i) parts_left_[i] = row_tiles;
  share_out(batch_count_ * row_tiles, [&](int task, int) {
    const int index = task / row_tiles, tile = task % row_tiles;
    float* gate_up = workspace(0) + index * kGateUpFloats;
    multiply_gate_up(batches_[index], tile, gate_up, rows_after(batches_[index], tile));
    if (--parts_left_[index] == 0) activate(batches_[index], gate_up);
  });
}

// Once for each pair, by whichever unit has its first block.
void ExpertPass::add_down_biases(const Batch& batch, int first, int count, float* sums) const {
  const float* biases = view_.down_biases(batch.expert) + first;
  for (int i = batch.first; i < batch.first + batch.count; ++i) {
    const float gate =
        layer_.activation_spec.gate_on_input ? 1.f : round_.gates[uint32_t(pairs_[i])];
    for (int column = 0; column < count; ++column)
      sums[sum_offsets_[i] + column] += gate * biases[column];
  }
}

// A task owns some output columns and adds every batch to them, so no two threads share a sum.
void ExpertPass::run_down(int tokens) {
  const int hidden = shape_.groups * kGroup, all_tiles = hidden / kTileRows;
  const int tiles_that_fit = (workspace_floats(shape_) / tokens - kRowPadding) / kTileRows;
  const int waves = ceiling(all_tiles, tiles_that_fit * team_.size());
  const int task_tiles = ceiling(all_tiles, waves * team_.size());
  const int stride = task_tiles * kTileRows + kRowPadding;
  for (int i = 0; i < pair_count_; ++i)
    sum_offsets_[i] = uint32_t(pairs_[i]) / shape_.top_k * stride;

  share_out(ceiling(all_tiles, task_tiles), [&](int task, int thread) {
    const int first_tile = task * task_tiles, count = std::min(task_tiles, all_tiles - first_tile);
    float* sums = workspace(thread);
    std::fill_n(sums, tokens * stride, 0.f);
    Tiles next = tiles(batches_[0], kDown, first_tile);
    for (int i = 0; i < batch_count_; ++i) {
      const Batch& batch = batches_[i];
      const Tiles current = next;
      if (i + 1 < batch_count_) next = tiles(batches_[i + 1], kDown, first_tile);
      view_.multiply({current, count, false, batch.count, nullptr, counting_.get(), sums,
                      &sum_offsets_[batch.first], next},
                     neurons_.get(), size_t(batch.block) * pair_count_ + batch.first);
      if (layer_.biases && batch.block == 0)
        add_down_biases(batch, first_tile * kTileRows, count * kTileRows, sums);
    }
    for (int token = 0; token < tokens; ++token)
      std::copy_n(sums + token * stride, count * kTileRows,
                  round_.y + size_t(token) * hidden + first_tile * kTileRows);
  });
}

}  // namespace hm
