// Holds the kernels named by the macro KERNELS to the scalar ones. Prints the cases that agreed.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "descriptors.h"

using namespace hm;

namespace {

constexpr int kTiles = 3, kMaxTokens = 21, kRow = kTiles * kTileRows;
const Kernels &tested = *KERNELS(), &scalar = *scalar_kernels();
std::mt19937 random_bits;
int cases = 0;

std::vector<uint8_t> random_bytes(int count, int low, int high) {
  std::vector<uint8_t> bytes(count);
  for (uint8_t& byte : bytes) byte = std::uniform_int_distribution(low, high)(random_bits);
  return bytes;
}

std::vector<float> random_floats(int count, float spread) {
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution(0.f, spread)(random_bits);
  return values;
}

void expect_close(const std::vector<float>& actual, const std::vector<float>& expected,
                  float tolerance, const char* what) {
  float largest = 0;
  for (float value : expected) largest = std::max(largest, std::fabs(value));
  for (size_t i = 0; i < actual.size(); ++i)
    if (!(std::fabs(actual[i] - expected[i]) <= tolerance * largest)) {
      std::printf("%s, case %d: %g and not %g at %zu\n", what, cases, actual[i], expected[i], i);
      std::exit(1);
    }
  ++cases;
}

void check_product(int high_bits, int low_bits, int tokens, bool along_groups) {
  const auto scales = random_bytes(kTiles * kTileRows, tokens % 2 ? 0 : 140, tokens % 2 ? 15 : 155);
  const auto high = random_bytes(kTiles * tile_bytes(high_bits), 0, 255);
  const auto low = random_bytes(kTiles * tile_bytes(low_bits), 0, 255);
  const Tiles tiles{scales.data(), high.data(), low.data(), high_bits, low_bits, 2.f};
  std::vector<ActivationGroup> x(tokens * kTiles);
  for (ActivationGroup& group : x)
    tested.quantise_operand(random_floats(kGroup, 1).data(), random_floats(kGroup, 1).data(), 1,
                            &group);
  std::vector<int32_t> x_offsets, out_offsets;
  for (int t = 0; t < tokens; ++t)
    x_offsets.push_back((tokens - 1 - t) * kTiles), out_offsets.push_back(t * kRow);
  const auto multiply = [&](const Kernels& kernels) {
    std::vector<float> out(tokens * kRow, 1e-6f);
    kernels.multiply({tiles, kTiles, along_groups, tokens, x.data(), x_offsets.data(), out.data(),
                      out_offsets.data(), tiles});
    return out;
  };
  expect_close(multiply(tested), multiply(scalar), 1e-4f, "multiply");
}

void check_chunks(const Format& format, int high_bits, int low_bits, int tokens,
                  bool along_groups) {
  // Bytes that make scales of a like, finite size in every type.
  const Descriptor& descriptor = descriptor_of(format);
  const int largest = descriptor.has_scales_plane ? 255 : 63;
  const auto scales = random_bytes(kTiles * descriptor.scale_bytes(format), 60, 63);
  const auto high = random_bytes(kTiles * descriptor.plane_bytes[high_bits], 0, largest);
  const auto low = random_bytes(kTiles * descriptor.plane_bytes[low_bits], 0, largest);
  std::vector<int8_t> grid;
  for (uint8_t byte : random_bytes(2048 * 8, 0, 2)) grid.push_back(byte - 1);
  Layer layer{};
  layer.format = format, layer.codebook = grid.data();
  const Tiles tiles{scales.data(), high.data(), low.data(), high_bits, low_bits, 1.f};
  std::vector<ActivationChunks> x(tokens * kTiles);
  for (ActivationChunks& group : x)
    tested.quantise_chunks(random_floats(kGroup, 1).data(), random_floats(kGroup, 1).data(), 1,
                           &group);
  std::vector<int32_t> x_offsets, out_offsets;
  for (int t = 0; t < tokens; ++t)
    x_offsets.push_back((tokens - 1 - t) * kTiles), out_offsets.push_back(t * kRow);
  const auto multiply = [&](const Kernels& kernels) {
    std::vector<float> out(tokens * kRow);
    (kernels.*descriptor.multiply)({tiles, kTiles, along_groups, tokens, nullptr, x_offsets.data(),
                                    out.data(), out_offsets.data(), tiles, x.data(), &layer});
    return out;
  };
  expect_close(multiply(tested), multiply(scalar), 1e-4f, "multiply by chunks");
}

void check_codes(int tokens, bool along_groups) {
  using enum ScaleType;
  for (const Format& format : {Format{FormatKind::kMxfp4, 32, kE8M0, false},
                               {FormatKind::kInt4, 32, kBfloat16, false},
                               {FormatKind::kInt4, 64, kFloat32, true},
                               {FormatKind::kInt4, 128, kFloat16, true}}) {
    for (int low : {0, 1}) check_chunks(format, 3, low, tokens, along_groups);
    if (descriptor_of(format).reads_residual_alone)
      check_chunks(format, 1, 0, tokens, along_groups);
  }
  for (auto [high, low] : {std::pair{1, 0}, {1, 2}, {4, 0}})
    check_chunks({FormatKind::kGgml}, high, low, tokens, along_groups);
}

// A trellis of so many planes, or a 4-bit code with or without zero points. The codes are not held
// to kLargestRun, which no emulated instruction set needs.
void check_rows(bool is_scaled, bool has_middles, int depth, int groups, int tokens,
                bool is_nvfp4 = false) {
  constexpr int kCount = 20;
  const int row_bytes = groups * kGroupBytes, floats = kStreams * stream_length(groups);
  const auto planes = random_bytes(kMaxDepth * kGroup * row_bytes, 0, 255);
  const auto rows = random_bytes(2 * kRowTile, 0, kGroup - 1);
  Levels levels[kMaxDepth];
  for (Levels& table : levels) std::ranges::copy(random_bytes(16, 0, 32), table.begin());
  for (int i = 0; is_scaled && i < 16; ++i) levels[1][i] = levels[1][i % 4];
  RowReading reading{{}, levels + (is_scaled && depth == 1), depth, 16};
  for (int d = 0; d < depth; ++d) reading.planes[d] = &planes[d * kGroup * row_bytes];
  const auto scales = random_bytes(4 * kGroup * floats, 60, 63),
             zeros = random_bytes(kGroup * floats, 0, 15);
  const RowScales stored{is_scaled ? &scales[kLine] : nullptr,
                         has_middles ? &zeros[kLine] : nullptr,
                         ScaleType(is_nvfp4 ? 0 : 1 + random_bits() % 4),
                         is_nvfp4 ? kMaxSpans : 1 << random_bits() % 3};
  Prefetcher nothing{nullptr, nullptr, row_bytes};
  const auto random_code = [] { return std::uniform_int_distribution(-127, 127)(random_bits); };

  std::vector<InputGroups> x(tokens * groups), scratch(floats);
  std::vector<const InputGroups*> starts;
  for (int t = 0; t < tokens; ++t) {
    starts.push_back(&x[t * groups]);
    for (int c = 0; c < groups * kGroup; ++c) {
      InputGroups& own = x[t * groups + c / kGroup / 4];
      const int chunk = c / kChunk % (4 * kChunks);
      own.scales[chunk] = 1 + chunk;
      own.sums[chunk] += (own.codes[input_place(c, is_scaled)] = random_code()) * own.scales[chunk];
      own.starts[c / 16 % 2][chunk] -= reading.middle * own.codes[input_place(c, is_scaled)];
    }
  }
  const auto multiply = [&](const Kernels& kernels) {
    float out[kMaxRowTokens][kGroup];
    kernels.multiply_rows({reading, rows.data(), kCount, groups, tokens, starts.data(), out, stored,
                           &nothing, scratch.data()});
    std::vector<float> kept;
    for (int t = 0; t < tokens; ++t) kept.insert(kept.end(), out[t], out[t] + kCount);
    return kept;
  };
  expect_close(multiply(tested), multiply(scalar), 1e-5f, "multiply_rows");

  const RowSum::Run runs[] = {{reading, 0, 12, is_scaled}, {reading, 12, kCount, true}};
  std::vector<RowSum::Token> neurons(tokens, {{}, {0.5f, 2}, {7, -3}, nullptr});
  for (RowSum::Token& token : neurons) std::ranges::generate(token.codes, random_code);
  const auto add = [&](const Kernels& kernels) {
    std::vector<double> sums(tokens * floats, 1);
    for (int t = 0; t < tokens; ++t) neurons[t].sums = &sums[t * floats];
    kernels.add_rows({runs, rows.data(), neurons, groups, stored, &nothing, scratch.data()});
    std::vector<float> kept;
    for (int i = 0; i < tokens * groups * kGroup; ++i)
      kept.push_back(sums[i % tokens * floats + sum_place(i / tokens, groups)]);
    return kept;
  };
  expect_close(add(tested), add(scalar), 1e-5f, "add_rows");

  if (!is_scaled) return;
  std::vector<float> ours(3), theirs(3);
  tested.square_scales(stored, 3, 3 * groups, ours.data());
  scalar.square_scales(stored, 3, 3 * groups, theirs.data());
  expect_close(ours, theirs, 1e-5f, "square_scales");
}

void check_activations() {
  const auto values = random_floats(kGroup, 30), factors = random_floats(kGroup, 1);
  const auto quantise = [&](const Kernels& kernels) {
    ActivationGroup group;
    kernels.quantise(values.data(), factors.data(), 0.5f, &group);
    std::vector<float> rounded;
    float sum = 0;
    for (int8_t code : group.codes) sum += rounded.emplace_back(code * group.scale);
    rounded.push_back(sum - group.sum);
    return rounded;
  };
  // A value on the edge of a cell may round either way.
  expect_close(quantise(tested), quantise(scalar), 1.01f / 127, "quantise");
  const auto quantise_chunks = [&](const Kernels& kernels) {
    ActivationChunks group;
    kernels.quantise_chunks(values.data(), factors.data(), 0.5f, &group);
    std::vector<float> rounded;
    for (int i = 0; i < kGroup; ++i) rounded.push_back(group.codes[i] * group.scales[i / kChunk]);
    return rounded;
  };
  expect_close(quantise_chunks(tested), quantise_chunks(scalar), 1.01f / 127, "quantise_chunks");
  auto ours = values, theirs = values;
  tested.silu(ours.data()), scalar.silu(theirs.data());
  expect_close(ours, theirs, 1e-6f, "silu");
}

}  // namespace

int main() {
  for (int high = 1; high <= 4; ++high)
    for (int low = 0; low <= (high == 1 ? 0 : 3); ++low)
      for (int tokens = 1; tokens <= kMaxTokens; ++tokens)
        for (bool along_groups : {false, true}) check_product(high, low, tokens, along_groups);
  for (int tokens : {1, 2, 3, 4, 5, 6, 7, 11, 16})
    for (bool along_groups : {false, true}) check_codes(tokens, along_groups);
  for (int tokens : {1, 2, 3, 5, 13})
    for (int groups : {1, 2, 9}) {
      for (int depth : {1, 2, 3}) check_rows(false, false, depth, groups, tokens);
      for (int depth : {1, 2})
        for (bool has_middles : {false, true}) check_rows(true, has_middles, depth, groups, tokens);
      for (int depth : {1, 2}) check_rows(true, false, depth, groups, tokens, true);
    }
  for (int i = 0; i < 50; ++i) check_activations();
  std::printf("%s %d\n", tested.name, cases);
}
