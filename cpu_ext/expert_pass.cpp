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

int ceiling(int size, int step) { return (size + step - 1) / step; }

}  // namespace

ExpertPass::ExpertPass(const Kernels& kernels, Team& team, const PassShape& shape,
                       std::atomic<uint32_t>& progress)
    : kernels_(kernels),
      team_(team),
      shape_(shape),
      progress_(progress),
      pairs_(shape.max_pairs()),
      rows_(kernels, team, shape, progress),
      batches_(std::make_unique_for_overwrite<Batch[]>(shape.max_pairs() * shape.max_blocks)),
      input_offsets_(std::make_unique<int32_t[]>(shape.max_pairs())),
      counting_(std::make_unique<int32_t[]>(kBatchTokens)),
      gate_up_offsets_(std::make_unique<int32_t[]>(kBatchTokens)),
      sum_offsets_(std::make_unique<int32_t[]>(shape.max_pairs())),
      inputs_(std::make_unique_for_overwrite<ActivationChunks[]>(size_t(shape.max_num_tokens) *
                                                                 shape.groups)),
      neurons_(
          std::make_unique_for_overwrite<ActivationChunks[]>(shape.max_pairs() * shape.max_blocks)),
      workspace_(std::make_unique_for_overwrite<float[]>(workspace_floats(shape) * team.size() +
                                                         kRowPadding)),
      parts_left_(std::make_unique<std::atomic<int>[]>(kBatchesForEachThread * team.size())) {
  for (int i = 0; i < kBatchTokens; ++i) counting_[i] = i, gate_up_offsets_[i] = i * kGateUpStride;
}

bool ExpertPass::run(const Layer& layer, const Round& round, int tokens) {
  layer_ = layer, round_ = round;
  view_ = LayerView(kernels_, layer_, shape_.groups);
  if (tokens < 0 || tokens > shape_.max_num_tokens ||
      !pairs_.sort(layer, view_, round, tokens * shape_.top_k))
    return false;
  if (pairs_.count() && view_.is_by_neuron()) {
    unread_bytes_ += rows_.run(layer, round, tokens, pairs_);
    return true;
  }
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

void ExpertPass::make_batches() {
  batch_count_ = 0;
  for (int first = 0, end = 0; first < pairs_.count(); first = end) {
    const int expert = pairs_.expert(first);
    while (end < pairs_.count() && pairs_.expert(end) == expert) ++end;
    // Block by block, so that a base read for one precision is still cached for the next.
    for (int block = 0; block < layer_.blocks; ++block) {
      if (!shape_.has(expert, block)) continue;
      for (int i = first; i < end;) {
        int count = 0;
        while (i + count < end && count < kBatchTokens && pairs_.are_alike(i + count, i) &&
               pairs_.width(i + count) > block)
          ++count;
        if (count) batches_[batch_count_++] = {expert, block, i, count, pairs_.work(i)};
        i += std::max(count, 1);
      }
    }
  }
  for (int i = 0; i < pairs_.count(); ++i)
    input_offsets_[i] = pairs_.pair(i) / shape_.top_k * shape_.groups;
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
    const size_t block = size_t(pairs_.pair(batch.first + i)) * shape_.max_blocks + batch.block;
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
    const float gate = round_.gates[pairs_.pair(batch.first + i)];
    activate_block(kernels_, activation_spec, gate, biases, gate_up);
    view_.quantise(gate_up, gate_up + kGroup, activation_spec.gate_on_input ? 1.f : gate,
                   neurons_.get(), size_t(batch.block) * pairs_.count() + batch.first + i);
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
    const float gate = layer_.activation_spec.gate_on_input ? 1.f : round_.gates[pairs_.pair(i)];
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
  for (int i = 0; i < pairs_.count(); ++i) sum_offsets_[i] = pairs_.pair(i) / shape_.top_k * stride;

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
                     neurons_.get(), size_t(batch.block) * pairs_.count() + batch.first);
      if (layer_.biases && batch.block == 0)
        add_down_biases(batch, first_tile * kTileRows, count * kTileRows, sums);
    }
    for (int token = 0; token < tokens; ++token)
      std::copy_n(sums + token * stride, count * kTileRows,
                  round_.y + size_t(token) * hidden + first_tile * kTileRows);
  });
}

}  // namespace hm
