// The ops of a model around its experts, for the no-GPU engine. No struct holds the number of
// tokens, so one recording serves a batch of any size.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "moe_layer.h"
#include "kernels.h"
#include "team.h"

namespace hm::engine {

// A float tensor seen as [token][part][width].
struct Rows {
  float* data;
  int64_t token_stride, part_stride;
  int32_t parts, width;

  float* at(int64_t token, int part) const {
    return data + token * token_stride + part * part_stride;
  }
  float* operator[](int row) const { return at(row / parts, row % parts); }
};

enum class Storage : int32_t { kFloat32, kBfloat16, kFloat16 };

enum class Arithmetic : int32_t { kFill, kAffine, kAdd, kMultiply, kSigmoid, kSilu };

struct Elementwise {
  Rows out, a, b;  // a b of width 1 is broadcast
  Arithmetic arithmetic;
  float factor, constant;  // kAffine is a * factor + constant, and kAdd is a + b * factor
};

struct Embedding {
  Rows out;
  const int64_t* ids;
  const void* table;
  int64_t vocabulary;
  Storage storage;
};

struct RmsNorm {
  Rows out, x;
  const float* weight;  // may be null
  float epsilon;
};

struct Rotary {
  Rows out, x;  // a part is a head
  const int64_t* positions;
  const float* table;  // [position][cos, sin][pairs]
  int64_t table_rows;
  int32_t pairs;
  int32_t interleaved;
};

// kTileRows rows of one group, rotated and rounded as activations are.
struct ByteTile {
  int8_t codes[kGroup / 4][kTileRows][4];
  float scales[kTileRows];
};

struct ByteLinear {
  Rows out, x;
  const float* bias;      // may be null
  const float* signs;     // [groups * kGroup], applied before the rotation
  const ByteTile* tiles;  // [outputs / kTileRows][groups]
};

// Unquantised weights, as [outputs / kPanel][input][kPanel].
constexpr int kPanel = 16;
struct PanelLinear {
  Rows out, x;
  const float* bias;  // may be null
  const void* panels;
  Storage storage;
};

// A page is one head of one block, in fp16: keys as [block_size / kPanel][width][kPanel], then
// values as [block_size][width].
struct Attention {
  // A part is a head. key.data is null if another layer wrote the cache.
  Rows out, query, key, value;
  uint16_t* cache;
  int64_t block_stride, head_stride;
  const int32_t* query_starts;  // [request + 1]
  const int32_t* lengths;       // [request], with this step's tokens
  const int32_t* block_table;   // [request][table_stride]
  int64_t table_stride;
  const float* sinks;  // [head]; may be null
  int32_t cache_heads, block_size;
  int32_t window;  // 0 for none
  float scale;
  float soft_cap;  // 0 for none
};

// The rows of out, x and logits are contiguous.
struct Experts {
  Rows out, x, logits;
  const CpuMoELayer* layer;
  const uint8_t* flags;
  mutable Status status;
};

// Some of one request's (token, head) pairs that share a cache head.
constexpr int kQueryRows = 24;
constexpr int kWidestHead = 512;
struct QueryTile {
  int32_t request, cache_head, first_row, rows;
};

struct EngineKernels {
  // out[tokens][kTileRows] = x[tokens][groups] times one row of tiles.
  void (*multiply_bytes)(const ByteTile*, int groups, const ActivationGroup* x, int tokens,
                         float* out);
  // out[tokens][kPanel] = x[tokens][depth] times one panel.
  void (*multiply_panel)(Storage, const void* panel, int depth, const float* x, int64_t x_stride,
                         int tokens, float* out);
  void (*attend)(const Attention&, const QueryTile&);
};

extern const EngineKernels kScalar;

struct Context {
  const Kernels& kernels;
  Team& team;
  std::vector<ActivationGroup> activations{};
  std::vector<QueryTile> query_tiles{};

  // Calls body(first, last) over [0, count), on one thread unless sharing out pays. `cost` is
  // about the nanoseconds that one item takes.
  template <class Body>
  void split(int count, int64_t cost, const Body& body) {
    constexpr int64_t kMinTask = 4000;
    const int64_t most = std::min(count, team.size() == 1 ? 1 : team.size() * 8);
    const int64_t tasks = std::max<int64_t>(1, std::min(count * cost / kMinTask, most));
    team.run(tasks, [&](int task, int) {
      body(int(int64_t{count} * task / tasks), int(int64_t{count} * (task + 1) / tasks));
    });
  }
};

// `tiles` starts zeroed.
void round_weights(Context&, const void* weights, Storage, int outputs, int inputs,
                   const float* signs, ByteTile* tiles);

// Each is false if an index in its input is out of range, or if the pool has failed.
bool run(Context&, const Elementwise&, int tokens);
bool run(Context&, const Embedding&, int tokens);
bool run(Context&, const RmsNorm&, int tokens);
bool run(Context&, const Rotary&, int tokens);
bool run(Context&, const ByteLinear&, int tokens);
bool run(Context&, const PanelLinear&, int tokens);
bool run(Context&, const Attention&, int tokens);
inline bool run(Context&, const Experts& op, int tokens) {
  op.status = op.layer->forward(op.x.data, op.logits.data, op.flags, op.out.data, tokens);
  return op.status == Status::kOpen;
}

struct Program {
  // The op must outlive the program.
  template <class Op>
  void append(const Op& op) {
    steps.push_back([&op](Context& context, int tokens) { return run(context, op, tokens); });
    nanoseconds.push_back(0);
  }
  // Returns the number of steps that succeeded.
  size_t replay(Context& context, int tokens) {
    int64_t before = nanoseconds_now();
    for (size_t i = 0; i < steps.size(); ++i) {
      if (!steps[i](context, tokens)) return i;
      const int64_t after = nanoseconds_now();
      nanoseconds[i] += after - before, before = after;
    }
    return steps.size();
  }

  std::vector<std::function<bool(Context&, int tokens)>> steps;
  std::vector<int64_t> nanoseconds;  // of all the runs of each
};

}  // namespace hm::engine
