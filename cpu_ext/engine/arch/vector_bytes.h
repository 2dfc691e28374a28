// The 8-bit product for any vector width. Included inside a target stretch, after vector_math.h and
// after the instruction set has defined:
//   kByteTokenBlock          the tokens whose sums fit in registers, for two vectors of rows
//   signed_dot(sums, w, x)   adds each lane's four products of w + kWeightOffset and x

template <int kTokens>
HM_INLINE void multiply_rows(const ByteTile& tile, const ActivationGroup* x, int groups, int tokens,
                             float* out) {
  if constexpr (kTokens > 1)
    if (tokens < kTokens) return multiply_rows<kTokens - 1>(tile, x, groups, tokens, out);
  // One token reads the tile once, in order, and does best with a short prefetch.
  constexpr int kVectors = kTokens == 1 ? kTileRows / kLanes : 2;
  constexpr int kAhead = kTokens == 1 ? 512 : sizeof(ByteTile);
  for (int row = 0; row < kTileRows; row += kVectors * kLanes) {
    Ints sums[kTokens][kVectors] = {};
    _Pragma("GCC unroll 2") for (int step = 0; step < kGroup / 4; ++step) {
      Words w[kVectors];
      HM_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int8_t* codes = tile.codes[step][row + v * kLanes];
        if (v * kLanes % 16 == 0) __builtin_prefetch(codes + kAhead);
        w[v] = load<Words>(codes);
      }
      HM_UNROLL for (int t = 0; t < kTokens; ++t) {
        const Words quad = Words{} + load<uint32_t>(x[t * groups].codes + step * 4);
        HM_UNROLL for (int v = 0; v < kVectors; ++v) sums[t][v] =
            signed_dot(sums[t][v], w[v], quad);
      }
    }
    HM_UNROLL for (int t = 0; t < kTokens; ++t) {
      HM_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* target = out + t * kTileRows + row + v * kLanes;
        Floats sum = __builtin_convertvector(sums[t][v], Floats) * x[t * groups].scale;
        if constexpr (kWeightOffset != 0) sum -= x[t * groups].sum * kWeightOffset;
        store(target, sum * load<Floats>(tile.scales + row + v * kLanes) + load<Floats>(target));
      }
    }
  }
}

void multiply_bytes(const ByteTile* tiles, int groups, const ActivationGroup* x, int tokens,
                    float* out) {
  __builtin_memset(out, 0, sizeof(float) * tokens * kTileRows);
  for (int group = 0; group < groups; ++group)
    for (int t = 0; t < tokens; t += kByteTokenBlock)
      multiply_rows<kByteTokenBlock>(tiles[group], x + t * groups + group, groups, tokens - t,
                                     out + t * kTileRows);
}
