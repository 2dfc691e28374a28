// Reads IQ1_M's grid and then superblocks of the given bits, and writes the floats that the
// kernels take them for.
#include <cstdio>
#include <cstdlib>

#include "ggml_blocks.h"

using namespace hm;

int main(int, char** arguments) {
  const int bits = std::atoi(arguments[1]);
  static int8_t grid[2048 * 8];
  static uint8_t blocks[kTileRows / 2 * superblock_bytes(4)];
  if (!std::fread(grid, sizeof grid, 1, stdin)) return 1;
  while (std::fread(blocks, kTileRows / 2 * superblock_bytes(bits), 1, stdin)) {
    OpenTile open;
    open_tile(blocks, bits, grid, 0, 1, open);
    for (int row = 0; row < kTileRows; ++row)
      for (int column = 0; column < kGroup; ++column) {
        const int span = column / kOpenSpan, code = open.codes[column / 4][row][column % 4];
        const float weight = open.scales[span][row] * code - open.offsets[span][row];
        std::fwrite(&weight, sizeof weight, 1, stdout);
      }
  }
}
