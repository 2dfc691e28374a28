// Dense layers, quantised or not.
#include "engine/half.h"
#include "engine/steps.h"

namespace hm::engine {
namespace {

// Rows of x that stay in the second-level cache while the weights go by.
constexpr int kMaxRows = 96;

// Copies sums[rows][stride] to the outputs from `column` on, leaving out the weights' padding.
void write_columns(const float* sums, int stride, const float* bias, const Rows& out, int first_row,
                   int rows, int column) {
  const int count = std::min(stride, out.width - column);
  for (int r = 0; r < rows; ++r, sums += stride) {
    float* target = out[first_row + r] + column;
    for (int i = 0; i < count; ++i) target[i] = bias ? sums[i] + bias[column + i] : sums[i];
  }
}

void quantise_row(const Kernels& kernels, const float* x, int width, const float* signs,
                  ActivationGroup* out) {
  int at = 0;
  for (; at + kGroup <= width; at += kGroup) kernels.quantise(x + at, signs + at, 1, out++);
  if (at == width) return;
  float padded[kGroup] = {};
  std::copy(x + at, x + width, padded);
  kernels.quantise(padded, signs + at, 1, out);
}

}  // namespace

void round_weights(Context& context, const void* weights, Storage storage, int outputs, int inputs,
                   const float* signs, ByteTile* tiles) {
  const int groups = (inputs + kGroup - 1) / kGroup;
  context.split(
      (outputs + kTileRows - 1) / kTileRows, inputs * kTileRows, [&](int first, int last) {
        for (int row = first * kTileRows; row < std::min(last * kTileRows, outputs); ++row)
          for (int group = 0; group < groups; ++group) {
            const int column = group * kGroup, count = std::min(kGroup, inputs - column);
            float values[kGroup] = {};
            read_stored(storage, weights, int64_t{row} * inputs + column, count, values);
            ActivationGroup rounded;
            context.kernels.quantise(values, signs + column, 1, &rounded);
            ByteTile& tile = tiles[row / kTileRows * groups + group];
            tile.scales[row % kTileRows] = rounded.scale;
            for (int step = 0; step < kGroup / 4; ++step)
              std::copy_n(rounded.codes + step * 4, 4, tile.codes[step][row % kTileRows]);
          }
      });
}

bool run(Context& context, const ByteLinear& op, int tokens) {
  const int groups = (op.x.width + kGroup - 1) / kGroup, all_rows = tokens * op.x.parts;
  const int row_tiles = (op.out.width + kTileRows - 1) / kTileRows;
  if (context.activations.size() < size_t(kMaxRows * groups))
    context.activations.resize(kMaxRows * groups);
  ActivationGroup* x = context.activations.data();

  for (int first_row = 0; first_row < all_rows; first_row += kMaxRows) {
    const int rows = std::min(kMaxRows, all_rows - first_row);
    context.split(rows, op.x.width, [&](int first, int last) {
      for (int r = first; r < last; ++r)
        quantise_row(context.kernels, op.x[first_row + r], op.x.width, op.signs, x + r * groups);
    });
    context.split(row_tiles, groups * (200 + 100 * rows), [&](int first, int last) {
      alignas(64) float sums[kMaxRows * kTileRows];
      for (int tile = first; tile < last; ++tile) {
        context.kernels.for_engine->multiply_bytes(op.tiles + tile * groups, groups, x, rows, sums);
        write_columns(sums, kTileRows, op.bias, op.out, first_row, rows, tile * kTileRows);
      }
    });
  }
  return true;
}

// The rows of x are evenly spaced.
bool run(Context& context, const PanelLinear& op, int tokens) {
  const int all_rows = tokens * op.x.parts, depth = op.x.width;
  const int panels = (op.out.width + kPanel - 1) / kPanel;
  const int stretches = (all_rows + kMaxRows - 1) / kMaxRows;
  const ptrdiff_t panel_bytes = depth * kPanel * (op.storage == Storage::kFloat32 ? 4 : 2);
  const int64_t stride = op.x.parts == 1 ? op.x.token_stride : op.x.part_stride;
  const int64_t cost = depth * (4 + std::min(all_rows, kMaxRows) / 2);
  context.split(stretches * panels, cost, [&](int first, int last) {
    alignas(64) float sums[kMaxRows * kPanel];
    for (int item = first; item < last; ++item) {
      const int panel = item % panels, first_row = item / panels * kMaxRows;
      const int rows = std::min(kMaxRows, all_rows - first_row);
      context.kernels.for_engine->multiply_panel(
          op.storage, static_cast<const char*>(op.panels) + panel * panel_bytes, depth,
          op.x[first_row], stride, rows, sums);
      write_columns(sums, kPanel, op.bias, op.out, first_row, rows, panel * kPanel);
    }
  });
  return true;
}

}  // namespace hm::engine
