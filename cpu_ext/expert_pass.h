// The fused expert pass: gate/up, activation, down and the weighted sum, for one unit's share.
#pragma once

#include <memory>
#include <utility>

#include "pairs.h"
#include "rows/pass.h"
#include "team.h"

namespace hm {

// A token's result has the same bits whatever the batch and the number of threads.
class ExpertPass {
 public:
  // Allocates all the scratch that any round will use. `progress` rises during a round.
  ExpertPass(const Kernels& kernels, Team& team, const PassShape& shape,
             std::atomic<uint32_t>& progress);

  // False, with y untouched, if the plan does not fit the layer.
  bool run(const Layer& layer, const Round& round, int tokens);
  // What prices have spared since the last call.
  int64_t take_unread_bytes() { return std::exchange(unread_bytes_, 0); }
  RowPass& rows() { return rows_; }

 private:
  // Neighbours in the sorted pairs that run one block of one expert at one precision.
  struct Batch {
    int32_t expert, block, first, count;
    Work work;
  };

  template <class Body>
  void share_out(int tasks, const Body& body);

  float* workspace(int thread) const;

  void make_batches();
  void quantise_inputs(int tokens);
  void run_gate_up();
  void run_down(int tokens);

  Tiles tiles(const Batch& batch, Projection projection, int first_tile) const;
  void multiply_gate_up(const Batch& batch, int row_tile, float* gate_up, const Tiles& next);
  void activate(const Batch& batch, float* gate_up);
  void add_down_biases(const Batch& batch, int first, int count, float* sums) const;

  const Kernels& kernels_;
  Team& team_;
  const PassShape shape_;
  std::atomic<uint32_t>& progress_;
  Layer layer_{};
  LayerView view_{kernels_, layer_, 0};
  Round round_{};
  int batch_count_ = 0;
  int64_t unread_bytes_ = 0;

  SortedPairs pairs_;
  RowPass rows_;
  std::unique_ptr<Batch[]> batches_;
  std::unique_ptr<int32_t[]> input_offsets_, counting_, gate_up_offsets_, sum_offsets_;
  std::unique_ptr<ActivationChunks[]> inputs_, neurons_;
  std::unique_ptr<float[]> workspace_;
  std::unique_ptr<std::atomic<int>[]> parts_left_;
};

}  // namespace hm
