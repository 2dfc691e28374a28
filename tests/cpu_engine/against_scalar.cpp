// Holds the engine's kernels of the set that the macro KERNELS names to the scalar ones. Prints
// the cases that agreed.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "engine/half.h"

using namespace hm;
using namespace hm::engine;

namespace {

constexpr int kMaxTokens = 19;
std::mt19937 random_bits;
int cases = 0;

float gaussian() { return std::normal_distribution<float>()(random_bits); }
int8_t code() { return std::uniform_int_distribution(-127, 127)(random_bits); }

template <class Value, class Make>
std::vector<Value> filled(int count, Make make) {
  std::vector<Value> values(count);
  std::generate(values.begin(), values.end(), make);
  return values;
}

template <class Run>
void compare(int size, const char* what, Run run) {
  std::vector<float> actual(size), expected(size);
  run(*KERNELS()->for_engine, actual.data());
  run(kScalar, expected.data());
  float largest = 0;
  for (float value : expected) largest = std::max(largest, std::fabs(value));
  for (int i = 0; i < size; ++i)
    if (!(std::fabs(actual[i] - expected[i]) < 1e-5f * largest)) {
      std::printf("%s, case %d: %g and not %g at %d\n", what, cases, actual[i], expected[i], i);
      std::exit(1);
    }
  ++cases;
}

void check_bytes(int tokens) {
  constexpr int kGroups = 3;
  std::vector<ByteTile> tiles(kGroups);
  for (ByteTile& tile : tiles) {
    std::generate_n(reinterpret_cast<int8_t*>(tile.codes), sizeof tile.codes, code);
    std::generate_n(tile.scales, kTileRows, gaussian);
  }
  const auto x = filled<ActivationGroup>(tokens * kGroups, [] {
    ActivationGroup group{{}, gaussian(), 0};
    int sum = 0;
    for (int8_t& value : group.codes) sum += value = code();
    group.sum = sum * group.scale;
    return group;
  });
  compare(tokens * kTileRows, "bytes", [&](const EngineKernels& kernels, float* out) {
    kernels.multiply_bytes(tiles.data(), kGroups, x.data(), tokens, out);
  });
}

void check_panels(int tokens) {
  constexpr int kDepth = 37;
  const auto x = filled<float>(tokens * kDepth, gaussian);
  const auto floats = filled<float>(kDepth * kPanel, gaussian);
  const auto shorts = filled<uint16_t>(kDepth * kPanel, [] { return to_half(gaussian()); });
  for (Storage storage : {Storage::kFloat32, Storage::kBfloat16, Storage::kFloat16})
    compare(tokens * kPanel, "panel", [&](const EngineKernels& kernels, float* out) {
      const void* panel = floats.data();
      if (storage != Storage::kFloat32) panel = shorts.data();
      kernels.multiply_panel(storage, panel, kDepth, x.data(), kDepth, tokens, out);
    });
}

void check_attention(int tokens) {
  constexpr int kWidth = 48, kPage = 2 * kPanel * kWidth;
  const int32_t table[] = {5, 2, 0, 3, 6, 1, 4}, starts[] = {0, tokens}, length = 80 + tokens;
  auto cache = filled<uint16_t>(7 * kPage, [] { return to_half(gaussian()); });
  auto query = filled<float>(tokens * kWidth, gaussian);
  const float sink = 1;
  for (bool plain : {true, false})
    compare(tokens * kWidth, "attention", [&](const EngineKernels& kernels, float* out) {
      Attention a{};
      a.out = {out, kWidth, 0, 1, kWidth}, a.query = {query.data(), kWidth, 0, 1, kWidth};
      a.cache = cache.data(), a.block_stride = kPage, a.cache_heads = 1, a.block_size = kPanel;
      a.query_starts = starts, a.lengths = &length, a.block_table = table, a.scale = 0.2f;
      if (!plain) a.sinks = &sink, a.window = 41, a.soft_cap = 2;
      kernels.attend(a, {0, 0, 0, tokens});
    });
}

}  // namespace

int main() {
  for (int tokens = 1; tokens <= kMaxTokens; ++tokens)
    check_bytes(tokens), check_panels(tokens), check_attention(tokens);
  std::printf("%d\n", cases);
}
