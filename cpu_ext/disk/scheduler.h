// CRISP's width-aware scheduler (its Algorithm 1), between a disk and a unit's threads.
#pragma once

#include "piece_cache.h"
#include "single_pass.h"
#include "unit.h"

namespace hm {

// Each mechanism can be switched off, for benchmarks. native/disk.py explains them.
struct Policy {
  bool only_planes, only_prefix, by_frequency, overlap, widest_first;
  int32_t readers;
  double bytes_a_second, patience_seconds;
};

struct Stream {
  File file;
  // [expert][plane][block] for each of the unit's layers in turn.
  const Piece* pieces;
  int64_t budget;  // at least the room of any one expert
  Policy policy;
};

// In Mailbox::counters.
enum Counter {
  kHits,
  kMisses,
  kHitBytes,
  kStreamedBytes,
  kCachedBytes,
  kReadNs,
  kComputeNs,
  kOverlapNs,
  kWaitNs,
  kScheduleNs,
  kCounters
};

class Scheduler final : public Runner {
 public:
  Scheduler(const Kernels& kernels, Team& team, const PassShape& shape,
            std::span<const Layer> layers, const Stream& stream, Mailbox& mailbox);
  ~Scheduler() override;

  Status run(uint32_t layer, const Round& round, int tokens) override;
  int64_t take_unread_bytes() override { return pass_.take_unread_bytes(); }

 private:
  // One expert's work in a round. It is pending, then asked for, then ready, then done.
  struct Task {
    int expert;
    std::span<const int32_t> pairs;
    // Pieces. Those before `secured` are pinned, and cached or asked for.
    std::span<const int32_t> needs;
    size_t secured = 0;
    // Bytes of weights that its pairs run through: a measure of width and of time.
    int64_t width = 0;
    int64_t asked_bytes = 0;
    bool is_done = false;

    bool is_asked_for() const { return secured == needs.size(); }
  };

  int first_block(int expert) const {
    return (shape_.shard + shape_.shards - expert % shape_.shards) % shape_.shards;
  }
  int piece_of(int expert, int plane, int block) const;
  bool sort_pairs(const Round& round, int tokens);
  void make_tasks(const Round& round, int tokens);
  void list_needs(Task& task, const Round& round, double weight);

  void ask_ahead();
  bool ask_for(Task& task);
  void hand_over_reads();
  void make_room();
  Task* widest_ready();
  void await_news();
  bool compute(Task& task, const Round& round);
  void publish();

  const PassShape shape_;
  const std::vector<Layer> layers_;
  const Policy policy_;
  const int64_t budget_;
  const int page_;
  Mailbox& mailbox_;
  const std::vector<int> first_pieces_;
  const std::span<const Piece> pieces_;
  const int layer_count_;
  SinglePass pass_;
  std::unique_ptr<PieceCache> cache_;
  std::unique_ptr<Readers> readers_;
  bool is_disk_stuck_ = false;
  uint64_t counts_[kCounters] = {};

  // Of the round.
  Layer layer_{};
  int first_piece_ = 0;
  std::vector<uint64_t> keys_;
  std::vector<int32_t> pairs_, needs_, ending_at_[2];
  std::vector<Task> tasks_;  // in the order of priority
  size_t first_pending_ = 0, first_undone_ = 0;
  int tasks_ahead_ = 0;
  int64_t bytes_ahead_ = 0;
  std::vector<Readers::Read> reads_;
  std::vector<BlockPlanes> places_;
};

}  // namespace hm
