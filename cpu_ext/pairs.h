// A round's pairs in the order in which a unit runs them.
#pragma once

#include <algorithm>
#include <memory>

#include "layer_view.h"

namespace hm {

struct PassShape {
  int32_t max_num_tokens;
  int32_t top_k;
  int32_t groups;  // of the hidden size
  int32_t max_blocks;
  int32_t shard;
  int32_t shards;

  size_t max_pairs() const { return size_t(max_num_tokens) * top_k; }
  bool has(int expert, int block) const { return (expert + block) % shards == shard; }
};

// By expert, then work, then widest first: the pairs that run a block are a prefix of their run.
class SortedPairs {
 public:
  explicit SortedPairs(size_t room) : keys_(std::make_unique<uint64_t[]>(room)) {}

  // False if the plan does not fit the layer.
  bool sort(const Layer& layer, const LayerView& view, const Round& round, int pairs) {
    count_ = 0;
    for (int pair = 0; pair < pairs; ++pair) {
      const Work work = view.possible(round.work[pair]);
      if (work == Work::kSkip) continue;
      const int expert = round.experts[pair], blocks = round.blocks[pair];
      const bool is_priced = work != Work::kBase && round.prices[pair] > 0;
      if (work > Work::kFinish || expert < 0 || expert >= layer.expert_count || blocks < 0 ||
          blocks > layer.blocks || (is_priced && !view.is_by_neuron()))
        return false;
      keys_[count_++] = uint64_t(expert) << 48 | uint64_t(is_priced) << 46 | uint64_t(work) << 44 |
                        uint64_t(kWidest - blocks) << 32 | pair;
    }
    std::sort(keys_.get(), keys_.get() + count_);
    return true;
  }

  int count() const { return count_; }
  int expert(int i) const { return keys_[i] >> 48; }
  bool is_priced(int i) const { return keys_[i] >> 46 & 1; }
  Work work(int i) const { return Work(keys_[i] >> 44 & 3); }
  int width(int i) const { return kWidest - (keys_[i] >> 32 & kWidest); }
  uint32_t pair(int i) const { return keys_[i]; }
  // In all but their widths.
  bool are_alike(int i, int j) const { return keys_[i] >> 44 == keys_[j] >> 44; }

 private:
  static constexpr int kWidest = 0xfff;

  std::unique_ptr<uint64_t[]> keys_;
  int count_ = 0;
};

}  // namespace hm
