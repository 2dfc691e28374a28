// Plain loops: the kernels for any CPU, and the meaning of the vector ones.
#include <cmath>
#include <span>
#include <utility>

#include "engine/steps.h"
#include "ggml_blocks.h"

namespace hm {
namespace {

int digit(const uint8_t* words, int width, int row, int column) {
  const int bit = column / 4 * width;
  return words[(bit / 8 * kTileRows + row) * 4 + column % 4] >> bit % 8 & ((1 << width) - 1);
}

int plane_code(const uint8_t* tile, int bits, int row, int column) {
  const uint8_t* words = tile + column / kChunk * bits * kTileRows * 4;
  column %= kChunk;
  if (bits == 0) return 0;
  if (bits != 3) return digit(words, bits, row, column);
  return digit(words, 2, row, column) << 1 | digit(words + 2 * kTileRows * 4, 1, row, column);
}

void multiply(const Product& p) {
  const float middle = ((1 << (p.tiles.high_bits + p.tiles.low_bits)) - 1) * 0.5f;
  for (int i = 0; i < p.count; ++i) {
    const Tiles tile = p.tiles + i;
    for (int row = 0; row < kTileRows; ++row) {
      int16_t codes[kGroup];
      for (int column = 0; column < kGroup; ++column)
        codes[column] = plane_code(tile.high, tile.high_bits, row, column) << tile.low_bits |
                        plane_code(tile.low, tile.low_bits, row, column);
      const float scale = scale_value(tile.scales[row]) * tile.unit;
      for (int t = 0; t < p.tokens; ++t) {
        const ActivationGroup& x = p.x[p.x_offsets[t] + (p.along_groups ? i : 0)];
        int sum = 0;
        for (int column = 0; column < kGroup; ++column) sum += codes[column] * x.codes[column];
        p.out[p.out_offsets[t] + (p.along_groups ? 0 : i * kTileRows) + row] +=
            (sum * x.scale - x.sum * middle) * scale;
      }
    }
  }
}

float largest_magnitude(std::span<const float> values) {
  float largest = 0;
  for (float value : values)
    if (std::isnan(value) || std::fabs(value) > largest) largest = std::fabs(value);
  return largest;
}

void quantise(const float* values, const float* factors, float gain, ActivationGroup* out) {
  float v[kGroup];
  for (int i = 0; i < kGroup; ++i) v[i] = values[i] * factors[i];
  for (int stride = 1; stride < kGroup; stride *= 2)
    for (int i = 0; i < kGroup; ++i) {
      if (i & stride) continue;
      const float difference = v[i] - v[i + stride];
      v[i] += v[i + stride];
      v[i + stride] = difference;
    }
  const float largest = largest_magnitude(v);
  const float inverse = largest > 1e-30f ? 127.f / largest : 0.f;
  int sum = 0;
  for (int i = 0; i < kGroup; ++i) sum += out->codes[i] = std::lrint(v[i] * inverse);
  out->scale = largest * (kRotationScale / 127.f) * gain;
  out->sum = out->scale * sum;
}

float scale_at(const uint8_t* scales, int index, const Format& format) {
  uint32_t bits = 0;
  std::memcpy(&bits, scales + index * format.scale_size(), format.scale_size());
  if (format.scale_type == ScaleType::kFloat16) return half_value(bits);
  if (format.scale_type == ScaleType::kByte) return half_value(bits << 7);
  const int shift = format.scale_type == ScaleType::kE8M0 ? 23 : 32 - 8 * format.scale_size();
  return std::bit_cast<float>(bits << shift);
}

template <bool kLevels>
void unpack_exact(const Tiles& tiles, ptrdiff_t tile, const Format& format, OpenTile& open) {
  const uint8_t* scales = tiles.scales + tile * format.scale_bytes();
  const uint8_t* zeros = scales + kTileRows * format.spans() * format.scale_size();
  const bool is_base = tiles.high_bits == 3 && tiles.low_bits == 0;
  for (int row = 0; row < kTileRows; ++row)
    for (int column = 0; column < kGroup; ++column) {
      const int index = column / format.span * kTileRows + row;
      int value = plane_code((tiles + tile).high, tiles.high_bits, row, column) << tiles.low_bits |
                  plane_code((tiles + tile).low, tiles.low_bits, row, column);
      float scale = scale_at(scales, index, format);
      float middle = format.zero_points ? zeros[index] : kInt4Middle;
      if (kLevels) {
        value = (is_base ? kMxfp4BaseLevels : kMxfp4Levels)[value] + kLargestLevel;
        scale *= is_base ? kMxfp4BaseUnit : kMxfp4Unit, middle = kLargestLevel;
      } else if (is_base) {
        value *= 2, middle -= 0.5f;
      } else if (tiles.high_bits == 1) {
        middle = 0.5f;
      }
      open.codes[column / 4][row][column % 4] = value;
      open.scales[column / kOpenSpan][row] = scale;
      open.offsets[column / kOpenSpan][row] = scale * middle;
    }
}

void multiply_open(const OpenTile& open, const Product& p, int tile) {
  for (int t = 0; t < p.tokens; ++t) {
    const ActivationChunks& x = p.chunks[p.x_offsets[t] + (p.along_groups ? tile : 0)];
    float* out = p.out + p.out_offsets[t] + (p.along_groups ? 0 : tile * kTileRows);
    for (int span = 0; span < kOpenSpans; ++span)
      for (int row = 0; row < kTileRows; ++row) {
        int sum = 0, x_sum = 0;
        for (int column = span * kOpenSpan; column < (span + 1) * kOpenSpan; ++column)
          sum += open.codes[column / 4][row][column % 4] * x.codes[column],
              x_sum += x.codes[column];
        out[row] += (sum * open.scales[span][row] - x_sum * open.offsets[span][row]) *
                    x.scales[span * kOpenSpan / kChunk];
      }
  }
}

template <bool kLevels>
void multiply_exact(const Product& p) {
  OpenTile open;
  for (int tile = 0; tile < p.count; ++tile) {
    unpack_exact<kLevels>(p.tiles, tile, p.layer->format, open);
    multiply_open(open, p, tile);
  }
}

// The unsigned levels of one group of a row.
std::array<int, kGroup> row_levels(const RowReading& reading, bool is_scaled, ptrdiff_t group) {
  std::array<int, kGroup> levels{};
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    uint64_t words[kMaxDepth];
    for (int d = 0; d < reading.depth; ++d)
      std::memcpy(words + d, reading.planes[d] + group * kGroupBytes + chunk * 8, 8);
    for (int k = 0; k < kChunk; ++k) {
      int& level = levels[chunk * kChunk + k];
      if (is_scaled && reading.depth == 2)
        level = reading.levels[0][(words[0] >> 2 * k & 3) << 2 | (words[1] >> 2 * k & 3)];
      else
        for (int d = 0; d < reading.depth; ++d)
          level += reading.levels[d][std::rotr(words[d], 2 * k) & 15];
    }
  }
  return levels;
}

float scale_at(const RowScales& stored, int index) {
  return stored.scales ? scale_at(stored.scales, index, {.scale_type = stored.type}) : 1;
}

// No sum runs on past a scale.
template <int kStep>
void multiply_in_steps(const RowProduct& p) {
  const bool is_scaled = p.scales.scales;
  for (int i = 0; i < p.count; ++i) {
    double totals[kMaxRowTokens] = {};
    for (int g = 0; g < p.groups; ++g) {
      const int group = p.rows[i] * p.groups + g;
      const auto levels = row_levels(p.reading, is_scaled, group);
      for (int t = 0; t < p.tokens; ++t)
        for (int first = 0; first < kGroup; first += kStep) {
          const InputGroups& x = p.x[t][g / 4];
          const int at = group * p.scales.spans + first * p.scales.spans / kGroup,
                    chunk = first / kChunk;
          const int middle = p.scales.zeros ? 2 * p.scales.zeros[at] : is_scaled * p.reading.middle;
          int sum = 0;
          for (int c = first; c < first + kStep; ++c)
            sum += (levels[c] - middle) * x.codes[input_place(g * kGroup + c, is_scaled)];
          totals[t] +=
              is_scaled ? sum * x.scales[g % 4 * kChunks + chunk] * scale_at(p.scales, at) : sum;
        }
    }
    for (int t = 0; t < p.tokens; ++t) p.out[t][i] = totals[t];
  }
}

void multiply_rows(const RowProduct& p) {
  p.scales.spans == kMaxSpans ? multiply_in_steps<kChunk / 2>(p) : multiply_in_steps<kChunk>(p);
}

void add_rows(const RowSum& p) {
  const int length = stream_length(p.groups), columns = p.groups * kGroup / kStreams;
  for (int g = 0; g < p.groups; ++g) {
    int sums[kMaxRowTokens][kGroup], span = 0;
    float totals[kMaxRowTokens][kGroup];
    std::fill_n(sums[0], p.tokens.size() * kGroup, 0);
    std::fill_n(totals[0], p.tokens.size() * kGroup, 0.f);
    for (const RowSum::Run& run : p.runs) {
      for (int i = run.first; i < run.end; ++i) {
        const auto levels = row_levels(run.reading, p.scales.scales, p.rows[i] * p.groups + g);
        for (size_t t = 0; t < p.tokens.size(); ++t)
          for (int c = 0; c < kGroup; ++c) sums[t][c] += levels[c] * p.tokens[t].codes[i];
      }
      for (size_t t = 0; run.ends_span && t < p.tokens.size(); ++t)
        for (int c = 0; c < kGroup; ++c) {
          const int place = sum_place(g * kGroup + c, p.groups);
          const int at = (span * kStreams + place / length) * columns + place % length;
          const float centre =
              p.tokens[t].offsets[span] * (p.scales.zeros ? 2 * p.scales.zeros[at] : 1);
          totals[t][c] += (std::exchange(sums[t][c], 0) - centre) *
                          (p.tokens[t].scales[span] * scale_at(p.scales, at));
        }
      span += run.ends_span;
    }
    for (size_t t = 0; t < p.tokens.size(); ++t)
      for (int c = 0; c < kGroup; ++c)
        p.tokens[t].sums[sum_place(g * kGroup + c, p.groups)] += totals[t][c];
  }
}

void square_scales(const RowScales& stored, int rows, int count, float* out) {
  std::fill_n(out, rows, 0.f);
  for (int i = 0; i < rows * count; ++i)
    out[i / count] += scale_at(stored, i) * scale_at(stored, i) / count;
}

// The sums are left out, since the products here make their own.
void quantise_chunks(const float* values, const float* factors, float gain, ActivationChunks* out) {
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    float v[kChunk];
    for (int i = 0; i < kChunk; ++i) v[i] = *values++ * *factors++;
    const float largest = largest_magnitude(v), inverse = largest > 1e-30f ? 127.f / largest : 0.f;
    for (int i = 0; i < kChunk; ++i) out->codes[chunk * kChunk + i] = std::lrint(v[i] * inverse);
    out->scales[chunk] = largest * (1 / 127.f) * gain;
  }
}

void silu(float* values) {
  for (int i = 0; i < kGroup; ++i) values[i] /= 1.f + std::exp(-values[i]);
}

int64_t repeat_dots(int rounds) {
  int sum = 0, factor = 3;
  for (int i = 0; i < rounds; ++i) {
    asm volatile("" : "+r"(factor), "+r"(sum));
    sum ^= factor * factor;
  }
  return rounds;
}

}  // namespace

const Kernels* scalar_kernels() {
  static constexpr Kernels kernels{.name = "scalar",
                                   .multiply = multiply,
                                   .quantise = quantise,
                                   .quantise_operand = quantise,
                                   .silu = silu,
                                   .repeat_dots = repeat_dots,
                                   .multiply_int4 = multiply_exact<false>,
                                   .multiply_mxfp4 = multiply_exact<true>,
                                   .multiply_ggml = multiply_superblocks<multiply_open>,
                                   .quantise_chunks = quantise_chunks,
                                   .multiply_rows = multiply_rows,
                                   .add_rows = add_rows,
                                   .square_scales = square_scales,
                                   .for_engine = &engine::kScalar};
  return &kernels;
}

}  // namespace hm
