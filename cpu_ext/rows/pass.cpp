#include "rows/pass.h"

#include <numeric>
#include <utility>

namespace hm {
namespace {

constexpr int kTokensForEachTask = 4;
// A thread claims neighbouring blocks together, while that leaves each thread this many claims.
constexpr int kClaimsForEachThread = 16;
// A token's totals are locked in strips, so that threads can add to them side by side.
constexpr int kLocks = 64, kStripDoubles = 1024;

// A cache line longer than it need be, so that tokens do not share cache sets.
size_t stride(const PassShape& shape) { return kStreams * stream_length(shape.groups) + 8; }

}  // namespace

RowPass::Worker::Worker(const Kernels& kernels, const PassShape& shape)
    : runner(kernels, shape.groups),
      sums(std::min(kMaxRowTokens, shape.max_num_tokens) * stride(shape)),
      floats(2 * shape.groups * kGroup) {
  std::ranges::fill(tokens, -1);
}

RowPass::RowPass(const Kernels& kernels, Team& team, const PassShape& shape,
                 std::atomic<uint32_t>& progress)
    : team_(team),
      kernels_(kernels),
      shape_(shape),
      progress_(progress),
      rotation_(shape.groups),
      batches_(shape.max_pairs() * shape.max_blocks),
      groups_(size_t(shape.max_num_tokens) * ((shape.groups + 3) / 4)),
      inputs_(shape.max_num_tokens),
      totals_(shape.max_num_tokens * stride(shape)),
      locks_(std::make_unique<Lock[]>(kLocks)) {
  for (int i = 0; i < team.size(); ++i)
    workers_.push_back(std::make_unique<Worker>(kernels, shape));
}

template <class Body>
void RowPass::for_each_token(const Body& body) {
  team_.run((tokens_ + kTokensForEachTask - 1) / kTokensForEachTask, [&](int task, int thread) {
    const int first = task * kTokensForEachTask;
    for (int token = first; token < std::min(tokens_, first + kTokensForEachTask); ++token)
      body(token, *workers_[thread]);
  });
}

int64_t RowPass::run(const Layer& layer, const Round& round, int tokens, const SortedPairs& pairs) {
  layer_ = &layer, round_ = round, tokens_ = tokens, pairs_ = &pairs;
  make_batches();
  for_each_token([&](int token, Worker& worker) { round_input(token, worker); });
  unclaimed_ = 0, unread_bytes_ = 0;
  const int workers = std::min(team_.size(), batch_count_);
  team_.run(workers, [&](int number, int) { work(number, workers); });
  for_each_token([&](int token, Worker& worker) { write_output(token, worker); });
  return unread_bytes_;
}

// Block after block for the same pairs, so that their sums stay with one thread.
void RowPass::make_batches() {
  const SortedPairs& pairs = *pairs_;
  batch_count_ = 0;
  for (int first = 0, end = 0; first < pairs.count(); first = end) {
    while (end < pairs.count() && pairs.are_alike(end, first)) ++end;
    const int parts = (end - first + kMaxRowTokens - 1) / kMaxRowTokens;
    end = first + (end - first + parts - 1) / parts;
    const int expert = pairs.expert(first);
    for (int block = 0, count = end - first; block < pairs.width(first); ++block) {
      while (pairs.width(first + count - 1) <= block) --count;
      if (shape_.has(expert, block))
        *(batches_ + batch_count_++) = {
            {expert, block, pairs.work(first), pairs.is_priced(first)}, first, count};
    }
  }
}

void RowPass::round_input(int token, Worker& worker) {
  const int hidden = shape_.groups * kGroup;
  const float* x = round_.x + size_t(token) * hidden;
  InputGroups* groups = groups_ + size_t(token) * ((shape_.groups + 3) / 4);
  RowInput& input = *(inputs_ + token) = {groups, 0, 0, 0};
  if (layer_->format.kind == FormatKind::kTrellis) {
    float* rotated = worker.floats + hidden;
    rotation_(x, layer_->input_scale, worker.floats + 0, rotated);
    int8_t* codes = reinterpret_cast<int8_t*>(worker.floats + 0);
    input.square = sum_of_squares(rotated, hidden);
    const float least = kernels_.least_range ? kernels_.least_range(rotated, hidden, false) : 0;
    input.step = round_to_bytes(rotated, hidden, least, codes);
    input.code_sum = std::accumulate(codes, codes + hidden, 0);
    // An odd group is followed by zeros, where another format's layer may have left codes.
    if (shape_.groups % 2) groups[shape_.groups / 4] = {};
    for (int g = 0; g < shape_.groups; ++g) order_codes(codes + g * kGroup, false, g, groups);
    return;
  }
  input.square = sum_of_squares(x, hidden);
  for (int g = 0; g < shape_.groups; ++g) {
    ActivationChunks chunks{};
    kernels_.quantise_chunks(x + g * kGroup, layer_->input_scale + g * kGroup, 0.5f, &chunks);
    order_codes(chunks.codes, true, g, groups);
    std::ranges::copy(chunks.scales, groups[g / 4].scales + g % 4 * kChunks);
    std::ranges::copy(chunks.sums, groups[g / 4].sums + g % 4 * kChunks);
    for (int i = 0; layer_->format.spans() == kMaxSpans && i < kMaxSpans; ++i) {
      const int8_t* half = chunks.codes + i * kChunk / 2;
      groups[g / 4].starts[i % 2][g % 4 * kChunks + i / 2] =
          -kMxfp4RowLevels.middle * std::accumulate(half, half + kChunk / 2, 0);
    }
  }
}

void RowPass::work(int number, int workers) {
  Worker& worker = *workers_[number];
  const int step = std::clamp(batch_count_ / (kClaimsForEachThread * workers), 1, layer_->blocks);
  // With few tokens each has its own slot throughout.
  const bool keeps_slots = tokens_ <= kMaxRowTokens;
  int64_t unread = 0;
  for (int index = unclaimed_.fetch_add(step), held = 0; index < batch_count_;) {
    const Batch& batch = *(batches_ + index);
    if (!keeps_slots && std::exchange(held, batch.first) != batch.first) hand_in(worker, number);
    BlockPair pairs[kMaxRowTokens];
    for (int i = 0; i < batch.count; ++i) {
      const size_t pair = pairs_->pair(batch.first + i), token = pair / shape_.top_k;
      const int slot = keeps_slots ? token : i;
      worker.tokens[slot] = token;
      const size_t block = pair * shape_.max_blocks + batch.block;
      pairs[i] = {inputs_ + token, round_.gates[pair], batch.is_priced ? round_.prices[pair] : 0,
                  batch.work == Work::kFinish ? round_.partial + block * 2 * kGroup : nullptr,
                  worker.sums + slot * stride(shape_)};
    }
    // Knowing the next block lets its rows be asked for early, but the last must be shared fairly.
    int next = index + 1;
    if (next % step == 0)
      next = batch_count_ - unclaimed_ > workers * step ? unclaimed_.fetch_add(step) : -1;
    unread += worker.runner.run(*layer_, batch, {pairs, size_t(batch.count)},
                                0 <= next && next < batch_count_ ? batches_ + next : nullptr);
    index = next < 0 ? unclaimed_.fetch_add(step) : next;
    if (number == 0) progress_.fetch_add(1, std::memory_order_relaxed);
  }
  hand_in(worker, number);
  unread_bytes_ += unread;
}

void RowPass::hand_in(Worker& worker, int number) {
  const int size = stride(shape_) - 8, strips = (size + kStripDoubles - 1) / kStripDoubles;
  for (int slot = 0; slot < kMaxRowTokens; ++slot) {
    const int token = std::exchange(worker.tokens[slot], -1);
    for (int i = 0; token >= 0 && i < strips; ++i) {
      const int strip = (number + i) % strips, first = strip * kStripDoubles;
      std::mutex& lock = locks_[(token * strips + strip) % kLocks];
      // It is held too briefly to sleep for.
      while (!lock.try_lock()) std::this_thread::yield();
      move_sums(worker.sums + (slot * stride(shape_) + first),
                totals_ + (token * stride(shape_) + first), std::min(kStripDoubles, size - first));
      lock.unlock();
    }
  }
}

void RowPass::write_output(int token, Worker& worker) {
  const int hidden = shape_.groups * kGroup;
  float* y = round_.y + size_t(token) * hidden;
  double* totals = totals_ + token * stride(shape_);
  order_sums(totals, shape_.groups, y);
  std::fill_n(totals, stride(shape_), 0.);
  if (layer_->format.kind == FormatKind::kTrellis) {
    rotation_(y, nullptr, worker.floats + 0, y);
    for (int i = 0; i < hidden; ++i) y[i] *= layer_->output_scale[i];
  }
  if (!layer_->biases) return;
  // Once for each pair, by whichever unit has its first block.
  for (int pair = token * shape_.top_k; pair < (token + 1) * shape_.top_k; ++pair) {
    const int expert = round_.experts[pair];
    if (round_.work[pair] == Work::kSkip || !round_.blocks[pair] || !shape_.has(expert, 0))
      continue;
    const float* biases = LayerView(kernels_, *layer_, shape_.groups).down_biases(expert);
    const float gate = layer_->activation_spec.gate_on_input ? 1.f : round_.gates[pair];
    for (int i = 0; i < hidden; ++i) y[i] += gate * biases[i];
  }
}

void RowPass::write_partials(const Layer& layer, const Round& round, int tokens) {
  layer_ = &layer, round_ = round, tokens_ = tokens;
  for_each_token([&](int token, Worker& worker) {
    round_input(token, worker);
    for (size_t pair = token * shape_.top_k; pair < size_t(token + 1) * shape_.top_k; ++pair)
      for (int block = 0; round.work[pair] == Work::kFinish && block < round.blocks[pair]; ++block)
        worker.runner.write_partial(
            layer, {round.experts[pair], block, Work::kBase, false},
            {inputs_ + token, 0, 0, nullptr, nullptr},
            round.partial + (pair * shape_.max_blocks + block) * 2 * kGroup);
  });
}

}  // namespace hm
