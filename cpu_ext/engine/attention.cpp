// Causal attention over vLLM's paged cache.
#include "engine/half.h"
#include "engine/steps.h"

namespace hm::engine {
namespace {

void write_cache(const Attention& a, int head, int tokens) {
  const int width = a.key.width;
  for (int request = 0, token = 0; token < tokens; ++request) {
    for (const int end = a.query_starts[request + 1]; token < end; ++token) {
      const int position = a.lengths[request] - (end - token), slot = position % a.block_size;
      const int block = a.block_table[request * a.table_stride + position / a.block_size];
      uint16_t* page = a.cache + block * a.block_stride + head * a.head_stride;
      uint16_t* keys = page + slot / kPanel * kPanel * width + slot % kPanel;
      uint16_t* values = page + (a.block_size + slot) * width;
      const float *key = a.key.at(token, head), *value = a.value.at(token, head);
      for (int i = 0; i < width; ++i) keys[i * kPanel] = to_half(key[i]);
      for (int i = 0; i < width; ++i) values[i] = to_half(value[i]);
    }
  }
}

}  // namespace

bool run(Context& context, const Attention& a, int tokens) {
  if (a.key.data)
    context.team.run(a.cache_heads, [&](int head, int) { write_cache(a, head, tokens); });

  std::vector<QueryTile>& tiles = context.query_tiles;
  tiles.clear();
  const int group = a.query.parts / a.cache_heads;
  for (int request = 0; a.query_starts[request] < tokens; ++request) {
    const int rows = (a.query_starts[request + 1] - a.query_starts[request]) * group;
    for (int head = 0; head < a.cache_heads; ++head)
      for (int row = 0; row < rows; row += kQueryRows)
        tiles.push_back({request, head, row, std::min(kQueryRows, rows - row)});
  }
  // Later tokens see more keys, and the longest tasks should start first.
  context.team.run(tiles.size(), [&](int task, int) {
    context.kernels.for_engine->attend(a, tiles.rbegin()[task]);
  });
  return true;
}

}  // namespace hm::engine
