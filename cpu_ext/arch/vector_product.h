// The tile product for any vector width. Included inside a target stretch, after vector_math.h
// and after the instruction set has defined:
//   kRowVectors      vectors of rows held in registers, and
//   kTokenBlock      the tokens held beside them
//   kPackedSums      the sums that fit in registers beside the work of unpacking
//   dot(sums, w, x)  adds each lane's four products of unsigned w and signed x
//   dots_before_widening(bits), widen(sums)   for sums that are narrower than 32 bits
//   widen_bytes(address)                      kLanes bytes as kLanes words

#include "arch/vector_codes.h"

// Up to here, unpacking in registers is cheaper than unpacking a tile once into memory.
constexpr int kPackedTokenBlock = 4, kDirectTokens = 2 * kPackedTokenBlock;
constexpr int kWidestCode = 7;
constexpr int kBytesAhead = 4096;
constexpr int kTileVectors = kTileRows / kLanes;

// One tile's place in a product.
struct Position {
  const ActivationGroup* x;
  const int32_t* x_offsets;
  float* out;
  const int32_t* out_offsets;
  Floats scales[kTileVectors];
  float middle;
};

// The integer sums of kTokens tokens and kVectors vectors of rows, over one tile.
template <int kTokens, int kVectors, int kBits>
class Sums {
 public:
  HM_INLINE Sums(const Position& at, int first_token) : at_(at), first_token_(first_token) {
    HM_UNROLL for (int t = 0; t < kTokens; ++t) x_[t] = at.x + at.x_offsets[first_token + t];
  }

  HM_INLINE Words activations(int token, int chunk, int step) const {
    return Words{} + load<uint32_t>(x_[token]->codes + chunk * kChunk + step * 4);
  }

  HM_INLINE void add(int token, int vector, int step, Words w, Words x) {
    Ints& sum = narrow_[step % kChains][token][vector];
    sum = dot(sum, w, x);
    if (kRun <= 8 && (step + 1) % kRun == 0) {
      wide_[token][vector] += widen(sum);
      sum = Ints{};
    }
  }

  HM_INLINE void end_chunk(int chunk) {
    if (kRun != kSteps / 2 || chunk != 1) return;
    HM_UNROLL for (int t = 0; t < kTokens; ++t) {
      HM_UNROLL for (int v = 0; v < kVectors; ++v) {
        wide_[t][v] = widen(narrow_[0][t][v]);
        narrow_[0][t][v] = Ints{};
      }
    }
  }

  HM_INLINE void scale_into_output(int row) const {
    HM_UNROLL for (int t = 0; t < kTokens; ++t) {
      float* out = at_.out + at_.out_offsets[first_token_ + t] + row;
      const float scale = x_[t]->scale, offset = x_[t]->sum * at_.middle;
      HM_UNROLL for (int v = 0; v < kVectors; ++v) {
        Ints total = wide_[t][v];
        if constexpr (kRun > 8) {
          HM_UNROLL for (int c = 0; c < kChains; ++c) total += widen(narrow_[c][t][v]);
        }
        const Floats centred = __builtin_convertvector(total, Floats) * scale - offset;
        store(out + v * kLanes,
              centred * at_.scales[row / kLanes + v] + load<Floats>(out + v * kLanes));
      }
    }
  }

 private:
  static constexpr int kRun = std::min(kSteps, dots_before_widening(kBits));
  // So few sums would not hide the latency of `dot`.
  static constexpr int kChains = kTokens * kVectors < 4 && kRun == kSteps ? 2 : 1;

  const Position& at_;
  const int first_token_;
  const ActivationGroup* x_[kTokens];
  Ints wide_[kTokens][kVectors] = {};
  Ints narrow_[kChains][kTokens][kVectors] = {};
};

template <int kTokens, int kHigh, int kLow>
HM_INLINE void multiply_block(PackedCodes<kHigh, kLow> codes, const Position& at, int first_token,
                              const Upcoming& next) {
  constexpr int kVectors = std::min<int>(kTileVectors, std::bit_floor(1u * kPackedSums / kTokens));
  constexpr int kPasses = kTileVectors / kVectors;
  const Upcoming upcoming{next.high, next.low, kHigh, kLow};  // so that its loops unroll
  _Pragma("GCC unroll 1") for (int pass = 0; pass < kPasses; ++pass) {
    const int row = pass * kVectors * kLanes;
    Sums<kTokens, kVectors, kHigh + kLow> sums(at, first_token);
    _Pragma("GCC unroll 1") for (int chunk = 0; chunk < kGroup / kChunk; ++chunk) {
      HM_UNROLL for (int half = 0; half < 2; ++half) {
        const int part = pass * 8 + chunk * 2 + half;
        if (part % kPasses == 0) upcoming.prefetch_eighth(part / kPasses);
        HM_UNROLL for (int v = 0; v < kVectors; ++v) {
          const FourSteps w = codes(chunk, half, row + v * kLanes);
          HM_UNROLL for (int i = 0; i < 4; ++i) {
            HM_UNROLL for (int t = 0; t < kTokens; ++t)
                sums.add(t, v, half * 4 + i, w.step[i], sums.activations(t, chunk, half * 4 + i));
          }
        }
      }
      sums.end_chunk(chunk);
    }
    sums.scale_into_output(row);
  }
}

template <int kTokens, int kBits>
HM_INLINE void multiply_block(UnpackedCodes<kBits> codes, const Position& at, int first_token,
                              const Upcoming& upcoming) {
  constexpr int kPasses = kTileVectors / kRowVectors;
  static_assert(kPasses <= 2);
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = pass * kRowVectors * kLanes;
    Sums<kTokens, kRowVectors, kBits> sums(at, first_token);
    _Pragma("GCC unroll 1") for (int chunk = 0; chunk < kGroup / kChunk; ++chunk) {
      HM_UNROLL for (int i = 0; i < 2 / kPasses; ++i)
          upcoming.prefetch_eighth((pass * 4 + chunk) * 2 / kPasses + i);
      HM_UNROLL for (int step = 0; step < 8; ++step) {
        Words w[kRowVectors];
        HM_UNROLL for (int v = 0; v < kRowVectors; ++v) w[v] =
            codes(chunk * 8 + step, row + v * kLanes);
        HM_UNROLL for (int t = 0; t < kTokens; ++t) {
          const Words x = sums.activations(t, chunk, step);
          HM_UNROLL for (int v = 0; v < kRowVectors; ++v) sums.add(t, v, step, w[v], x);
        }
      }
      sums.end_chunk(chunk);
    }
    sums.scale_into_output(row);
  }
}

// Whole blocks of kTokens tokens, then one smaller block.
template <int kTokens, class Codes, class Place>
HM_INLINE void multiply_tile(Codes codes, const Place& at, int first, int end, Upcoming& upcoming) {
  for (; first + kTokens <= end; first += kTokens) {
    multiply_block<kTokens>(codes, at, first, upcoming);
    upcoming.high_bits = upcoming.low_bits = 0;
  }
  if constexpr (kTokens > 1)
    if (first < end) multiply_tile<kTokens - 1>(codes, at, first, end, upcoming);
}

// Codes that allow the same number of dots before widening share one copy of this function.
constexpr int widest_alike(int bits) {
  const int run = std::min(kSteps, dots_before_widening(bits));
  return bits < kWidestCode && std::min(kSteps, dots_before_widening(bits + 1)) == run
             ? widest_alike(bits + 1)
             : bits;
}

template <int kBits>
__attribute__((noinline)) void multiply_unpacked(const uint8_t* unpacked, const Position& at,
                                                 int tokens, Upcoming upcoming) {
  multiply_tile<kTokenBlock>(UnpackedCodes<kBits>{unpacked}, at, 0, tokens, upcoming);
}

template <int kHigh, int kLow>
HM_INLINE void unpack(PackedCodes<kHigh, kLow> codes, uint8_t* unpacked) {
  _Pragma("GCC unroll 1") for (int chunk = 0; chunk < kGroup / kChunk; ++chunk) {
    HM_UNROLL for (int row = 0; row < kTileRows; row += kLanes) {
      HM_UNROLL for (int half = 0; half < 2; ++half) {
        const FourSteps w = codes(chunk, half, row);
        HM_UNROLL for (int i = 0; i < 4; ++i)
            store(unpacked + (chunk * 8 + half * 4 + i) * kWordBytes + row * 4, w.step[i]);
      }
    }
  }
}

template <int kHigh, int kLow>
HM_INLINE void advance(Tiles& tiles) {
  tiles.scales += kTileRows, tiles.high += tile_bytes(kHigh), tiles.low += tile_bytes(kLow);
}

template <int kHigh, int kLow>
void multiply_bits(const Product& p) {
  Position at{p.x, p.x_offsets, p.out, p.out_offsets, {}, ((1 << (kHigh + kLow)) - 1) * 0.5f};
  const int ahead =
      std::min<int>(p.count, std::max<int>(1, kBytesAhead / tile_bytes(kHigh + kLow)));
  Tiles tile = p.tiles, soon = p.tiles + ahead;
  for (int i = 0; i < p.count; ++i, advance<kHigh, kLow>(tile), advance<kHigh, kLow>(soon)) {
    if (i + ahead == p.count) soon = p.next;
    __builtin_prefetch(soon.scales);
    HM_UNROLL for (int v = 0; v < kTileVectors; ++v) at.scales[v] =
        scale_values(tile.scales + v * kLanes, tile.unit);
    const PackedCodes<kHigh, kLow> codes{tile.high, tile.low};
    Upcoming upcoming{soon.high, soon.low, kHigh, kLow};
    if (p.tokens <= kDirectTokens) {
      multiply_tile<kPackedTokenBlock>(codes, at, 0, p.tokens, upcoming);
    } else {
      alignas(64) uint8_t unpacked[kTileRows * kGroup];
      unpack(codes, unpacked);
      multiply_unpacked<widest_alike(kHigh + kLow)>(unpacked, at, p.tokens, upcoming);
    }
    if (p.along_groups)
      at.x += 1;
    else
      at.out += kTileRows;
  }
}

template <int kHigh>
constexpr std::array kByLowBits{multiply_bits<kHigh, 0>, multiply_bits<kHigh, 1>,
                                multiply_bits<kHigh, 2>, multiply_bits<kHigh, 3>};

void multiply(const Product& p) {
  static constexpr std::array kByBits{kByLowBits<2>, kByLowBits<3>, kByLowBits<4>};
  // Only a residual, read alone, has fewer than two high bits.
  if (p.tiles.high_bits == 1) multiply_bits<1, 0>(p);
  if (p.tiles.high_bits >= 2) kByBits[p.tiles.high_bits - 2][p.tiles.low_bits](p);
}

int64_t repeat_dots(int rounds) {
  constexpr int kSums = kRowVectors * kTokenBlock;
  Ints sums[kSums] = {};
  Words w{};
  for (int round = 0; round < rounds; ++round) {
    HM_UNROLL for (Ints& sum : sums) {
      asm volatile("" : HM_VECTOR_REGISTER(w), HM_VECTOR_REGISTER(sum));
      sum = dot(sum, w, w);
    }
  }
  return int64_t{rounds} * kSums * kLanes * 4;
}
