// One block of one expert, for some tokens: base gate/up, selection, the chosen rows, and down.
#pragma once

#include <memory>

#include "layer_view.h"
#include "rows/kernels.h"
#include "rows/row_set.h"

namespace hm {

// A token's x, rounded. The last two are of a trellis, whose whole row has one step.
struct RowInput {
  const InputGroups* groups;
  float square;  // of x * input_scale, which is 1 for 4-bit rows, as is output_scale
  float step, code_sum;
};

struct BlockPair {
  const RowInput* x;
  float gate, price;
  const float* partial;  // the block's, for Work::kFinish
  double* sums;          // by sum_place
};

// Its pairs have the same work, and either all have a price or none has.
struct BlockJob {
  int expert, block;
  Work work;
  bool is_priced;
};

// One thread's.
class BlockRunner {
 public:
  BlockRunner(const Kernels& kernels, int groups);

  // It asks for the first rows of `next`, if there is one. Returns the bytes that prices spared.
  int64_t run(const Layer& layer, const BlockJob& job, std::span<const BlockPair> pairs,
              const BlockJob* next);
  // The base gate/up alone, as a device computes it for Work::kFinish.
  void write_partial(const Layer& layer, const BlockJob& job, const BlockPair& pair, float* out);

 private:
  static constexpr int kDownMatrix = 2;

  // Where the block's rows of one matrix lie.
  struct Matrix {
    const uint8_t* planes[kMaxDepth];
    const uint8_t *scales, *zeros, *global_scale;
    uint8_t covered[kMaxDepth + 1];  // the rows that the job may read of each plane, and then 0

    Choice stored() const {
      return {RowSet::below(covered[0]), RowSet::below(covered[1]), RowSet::below(covered[2])};
    }
  };

  // Rows of gate or up that are multiplied together.
  struct Pick {
    int matrix, plane;
    RowReading reading;
    const uint8_t* rows;
    int count;
  };

  Matrix locate(const BlockJob& job, int matrix) const;
  RowReading reading(const Matrix& matrix, int first, int end) const;
  int first_picks(const BlockJob& job, const Matrix& matrix, int number, Pick* picks) const;
  void open(const Layer& layer, const BlockJob& job, std::span<const BlockPair> pairs);
  RowScales scales_of(int matrix) const;
  void read_block_scales();

  void begin_list();
  void list(const RowReading& reading, const uint8_t* rows, int count);
  void list_next();
  void lead(int rows);
  int tile_rows() const { return pairs_.size() < kSharedDownTokens ? 4 : kRowTile; }

  void multiply(const Pick& pick);
  void start_inputs();
  void apply_gain();
  void choose_inputs();
  void refine_inputs();
  void make_neurons();
  void add_down(int first, int count);
  int count_unread_rows() const;

  const Kernels& kernels_;
  const int groups_, row_bytes_;

  const Layer* layer_;
  BlockJob job_;
  std::span<const BlockPair> pairs_;
  const BlockJob* next_;
  bool is_scaled_;
  int input_matrices_;  // 2 for gate and up, 1 for up alone
  int span_;            // neurons that are rounded together
  const float *errors_, *biases_;
  Matrix matrices_[3];
  float global_scales_[3] = {1, 1, 1};  // 1 but for NVFP4

  // A trellis's scales, and the mean square of each row's weights: gate, up and down.
  alignas(64) float row_scales_[3 * kGroup], spreads_[3 * kGroup];
  // By token. The gate/up products have no bias yet.
  alignas(64) float inputs_[kMaxRowTokens][2 * kGroup], products_[kMaxRowTokens][kGroup];
  Choice chosen_[kMaxRowTokens][3];
  alignas(64) int8_t codes_[kMaxRowTokens][kGroup];
  float bars_[kMaxRowTokens];
  RowSum::Token down_tokens_[kMaxRowTokens];

  const uint8_t* listed_[kMaxDepth * (2 * kGroup + 2 * kRowTile)];
  Prefetcher soon_;
  struct alignas(kLine) Line {
    float values[kLine / sizeof(float)];
  };
  const std::unique_ptr<Line[]> scratch_;
};

}  // namespace hm
