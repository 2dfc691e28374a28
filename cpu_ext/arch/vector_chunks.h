// The codes that are not rotated, whose scales change with every chunk. Included inside a target
// stretch, after vector_product.h and after the instruction set has also defined:
//   widen_shorts(address)   kLanes 16-bit numbers as kLanes words
//   look_up(table, codes)   each byte from the 16 that every quarter of `table` repeats

constexpr int kChunkSteps = kChunk / 4;
constexpr bool kHasNarrowSums = dots_before_widening(kWidestCode) < kSteps;
// Narrow sums may wrap on the way: begun at ActivationChunks::starts, they end within range.
static_assert(kChunk / 2 * 127 * kLargestLevel <= INT16_MAX);

void quantise_chunks(const float* values, const float* factors, float gain, ActivationChunks* out) {
  constexpr int kVectors = kChunk / kLanes;
  Ints is_early_column{};
  HM_UNROLL for (int lane = 0; lane < kLanes; ++lane) is_early_column[lane] = lane % 4 < 2 ? -1 : 0;
  for (int chunk = 0; chunk < kChunks; ++chunk, values += kChunk, factors += kChunk) {
    Floats v[kVectors];
    Ints magnitudes{}, halves[2] = {};
    HM_UNROLL for (int i = 0; i < kVectors; ++i) {
      v[i] = load<Floats>(values + i * kLanes) * load<Floats>(factors + i * kLanes);
      const Ints magnitude = Ints(v[i]) & 0x7fffffff;
      magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
    }
    const float largest = __builtin_bit_cast(float, largest_lane(magnitudes));
    const float inverse = largest > 1e-30f ? 127.f / largest : 0.f;
    HM_UNROLL for (int i = 0; i < kVectors; ++i) {
      const Ints codes = nearest(v[i] * inverse);
      halves[2 * i / kVectors] = Ints(Words(halves[2 * i / kVectors]) + Words(codes));
      store(out->codes + chunk * kChunk + i * kLanes, __builtin_convertvector(codes, Bytes));
    }
    const Words both = Words(halves[0]) + Words(halves[1]);
    const uint32_t sum = sum_of_lanes(both), early = sum_of_lanes(both & Words(is_early_column));
    const float scale = out->scales[chunk] = largest * (1 / 127.f) * gain;
    out->sums[chunk] = scale * int32_t(sum);
    out->first_halves[chunk] = scale * int32_t(sum_of_lanes(Words(halves[0])));
    out->starts[chunk] =
        kHasNarrowSums ? (early * -kLargestLevel & 0xffff) | (sum - early) * -kLargestLevel << 16
                       : sum * -kLargestLevel;
  }
}

// One chunk of kLanes rows in registers. `kBits` is 4 for both planes, 3 for the base, 1 for the
// residual.
template <int kBits>
struct ExactChunk {
  Words words[kBits];

  HM_INLINE ExactChunk(const uint8_t* high, const uint8_t* low) {
    HM_UNROLL for (int i = 0; i < kBits; ++i) words[i] =
        load<Words>(i < 3 ? high + i * kWordBytes : low);
    if constexpr (kBits == 4) {
      // Into nibbles, with steps i and i + 4 in word i: 40 operations in all, and not 61.
      exchange<4>(words[0], words[1]), exchange<1>(words[3], words[2]);
      const Words first = words[0], second = words[1], even = words[3], odd = words[2];
      words[0] = join(first << 2, even), words[1] = join(first, odd);
      words[2] = join(second << 2, even >> 2), words[3] = join(second, odd >> 2);
    }
  }

  HM_INLINE Words operator[](int step) const {
    if constexpr (kBits == 4) return words[step % 4] >> step / 4 * 4 & in_every_byte(15);
    const Words last = words[kBits - 1] >> step & in_every_byte(1);
    if constexpr (kBits == 3) {
      const Words word = words[step / 4];
      return ((step % 4 ? word >> (step % 4 * 2 - 1) : word << 1) & in_every_byte(6)) | last;
    }
    return last;
  }

 private:
  // Swaps the odd runs of kWidth bits in `a` with the even ones in `b`.
  template <int kWidth>
  HM_INLINE static void exchange(Words& a, Words& b) {
    const Words swapped = (b ^ a >> kWidth) & in_every_byte(kWidth == 4 ? 0x0f : 0x55);
    a ^= swapped << kWidth, b ^= swapped;
  }
  HM_INLINE static Words join(Words high, Words low) {
    return low ^ ((high ^ low) & in_every_byte(0xcc));
  }
};

// One tile's place in a product. A weight is scale * (code - middle), or for MXFP4 scale * level.
struct ChunkPosition {
  const ActivationChunks* x;
  const int32_t* x_offsets;
  float* out;
  const int32_t* out_offsets;
  int chunk_shift;  // from a chunk's number to its span's
  Words levels;     // with kLargestLevel added
  Floats scales[kChunks][kTileVectors], middles[kChunks][kTileVectors];
};

template <int kTokens, int kVectors, bool kLevels>
class ChunkSums {
 public:
  HM_INLINE ChunkSums(const ChunkPosition& at, const ActivationChunks* const* x, int chunk)
      : at_(at), x_(x), chunk_(chunk) {
    HM_UNROLL for (int t = 0; t < kTokens; ++t) {
      HM_UNROLL for (Ints& sum : sums_[t]) sum =
          Ints(Words{} + (kLevels ? x[t]->starts[chunk] : 0));
    }
  }

  HM_INLINE Words activations(int token, int step) const {
    return Words{} + load<uint32_t>(x_[token]->codes + chunk_ * kChunk + step * 4);
  }
  HM_INLINE void add(int token, int vector, Words w, Words x) {
    sums_[token][vector] = dot(sums_[token][vector], w, x);
  }

  HM_INLINE void scale_into(float* const* outs, int first_vector) const {
    const int span = chunk_ >> at_.chunk_shift;
    HM_UNROLL for (int t = 0; t < kTokens; ++t) {
      const float scale = x_[t]->scales[chunk_], sum = x_[t]->sums[chunk_];
      HM_UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats centred = __builtin_convertvector(widen(sums_[t][v]), Floats) * scale;
        if constexpr (!kLevels) {
          asm("" : HM_VECTOR_REGISTER(centred));  // so that every block fuses the same product
          centred -= at_.middles[span][first_vector + v] * sum;
        }
        float* out = outs[t] + (first_vector + v) * kLanes;
        store(out, centred * at_.scales[span][first_vector + v] + load<Floats>(out));
      }
    }
  }

 private:
  const ChunkPosition& at_;
  const ActivationChunks* const* x_;
  const int chunk_;
  Ints sums_[kTokens][kVectors];
};

template <int kBits, bool kLevels>
struct PackedExact {
  static constexpr int kHigh = std::min(kBits, 3), kLow = kBits - kHigh;
  const uint8_t *high, *low;

  HM_INLINE ExactChunk<kBits> read(int chunk, int vector) const {
    return {high + chunk * kHigh * kWordBytes + vector * kLanes * 4,
            low + chunk * kWordBytes + vector * kLanes * 4};
  }
  HM_INLINE static Words finish(Words codes, Words levels) {
    return kLevels ? look_up(levels, codes) : codes;
  }
};

template <bool kLevels>
struct UnpackedExact {
  const uint8_t* codes;
};

template <int kTokens>
struct TokenRows {
  const ActivationChunks* x[kTokens];
  float* out[kTokens];

  HM_INLINE TokenRows(const ChunkPosition& at, int first) {
    HM_UNROLL for (int t = 0; t < kTokens; ++t) x[t] = at.x + at.x_offsets[first + t],
                                                out[t] = at.out + at.out_offsets[first + t];
  }
};

template <int kTokens, int kBits, bool kLevels>
HM_INLINE void multiply_block(PackedExact<kBits, kLevels> codes, const ChunkPosition& at,
                              int first_token, const Upcoming& next) {
  constexpr int kVectors = kTokens == 1 ? 2 : 1;
  const Upcoming upcoming{next.high, next.low, codes.kHigh,
                          codes.kLow};  // so that its loops unroll
  const TokenRows<kTokens> rows(at, first_token);
  const Words levels = at.levels;
  _Pragma("GCC unroll 1") for (int chunk = 0; chunk < kChunks; ++chunk) {
    upcoming.prefetch_eighth(2 * chunk), upcoming.prefetch_eighth(2 * chunk + 1);
    _Pragma("GCC unroll 1") for (int first = 0; first < kTileVectors; first += kVectors) {
      ChunkSums<kTokens, kVectors, kLevels> sums(at, rows.x, chunk);
      HM_UNROLL for (int v = 0; v < kVectors; ++v) {
        const ExactChunk<kBits> packed = codes.read(chunk, first + v);
        HM_UNROLL for (int step = 0; step < kChunkSteps; ++step) {
          const Words w = codes.finish(packed[step], levels);
          HM_UNROLL for (int t = 0; t < kTokens; ++t) sums.add(t, v, w, sums.activations(t, step));
        }
      }
      sums.scale_into(rows.out, first);
    }
  }
}

template <int kTokens, bool kLevels>
HM_INLINE void multiply_block(UnpackedExact<kLevels> unpacked, const ChunkPosition& at,
                              int first_token, const Upcoming& upcoming) {
  const TokenRows<kTokens> rows(at, first_token);
  _Pragma("GCC unroll 1") for (int first = 0; first < kTileVectors; first += kRowVectors) {
    _Pragma("GCC unroll 1") for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (first == 0) upcoming.prefetch_eighth(2 * chunk), upcoming.prefetch_eighth(2 * chunk + 1);
      ChunkSums<kTokens, kRowVectors, kLevels> sums(at, rows.x, chunk);
      const uint8_t* codes = unpacked.codes + chunk * kChunkSteps * kWordBytes + first * kLanes * 4;
      HM_UNROLL for (int step = 0; step < kChunkSteps; ++step) {
        Words w[kRowVectors];
        HM_UNROLL for (int v = 0; v < kRowVectors; ++v) w[v] =
            load<Words>(codes + step * kWordBytes + v * kLanes * 4);
        HM_UNROLL for (int t = 0; t < kTokens; ++t) {
          const Words x = sums.activations(t, step);
          HM_UNROLL for (int v = 0; v < kRowVectors; ++v) sums.add(t, v, w[v], x);
        }
      }
      sums.scale_into(rows.out, first);
    }
  }
}

template <bool kLevels>
__attribute__((noinline)) void multiply_unpacked(UnpackedExact<kLevels> codes,
                                                 const ChunkPosition& at, int tokens,
                                                 Upcoming upcoming) {
  multiply_tile<kTokenBlock>(codes, at, 0, tokens, upcoming);
}

HM_INLINE Floats exact_scales(const uint8_t* scales, int index, ScaleType type) {
  if (type == ScaleType::kFloat32) return load<Floats>(scales + 4 * index);
  const Words top = widen_shorts(scales + 2 * index) << 16;
  if (type == ScaleType::kBfloat16) return Floats(top);
  return Floats(Words(Ints(top) >> 3) & 0x8fffffff) * 0x1p112f;
}

template <int kBits, bool kLevels>
HM_INLINE void read_scales(const uint8_t* scales, const Format& format, ChunkPosition& at) {
  const int spans = kLevels ? kChunks : format.spans();
  const uint8_t* zeros = scales + kTileRows * spans * format.scale_size();
  for (int span = 0; span < spans; ++span) {
    HM_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const int index = span * kTileRows + v * kLanes;
      if constexpr (kLevels) {
        at.scales[span][v] =
            Floats(widen_bytes(scales + index) << 23) * (kBits == 3 ? kMxfp4BaseUnit : kMxfp4Unit);
      } else {
        Floats zero = Floats{} + float{kInt4Middle};
        if (kBits > 1 && format.zero_points)
          zero = __builtin_convertvector(Ints(widen_bytes(zeros + index)), Floats);
        at.scales[span][v] =
            exact_scales(scales, index, format.scale_type) * (kBits == 3 ? 2.f : 1.f);
        at.middles[span][v] = kBits == 4   ? zero
                              : kBits == 3 ? zero * 0.5f - 0.25f
                                           : Floats{} + 0.5f;
      }
    }
  }
}

template <int kBits, bool kLevels>
void multiply_exact(const Product& p) {
  using Codes = PackedExact<kBits, kLevels>;
  const Format format = p.layer->format;
  const ptrdiff_t scale_bytes = format.scale_bytes();
  ChunkPosition at;
  at.x = p.chunks, at.x_offsets = p.x_offsets, at.out = p.out, at.out_offsets = p.out_offsets;
  at.chunk_shift = format.span / (2 * kChunk);
  uint8_t levels[sizeof(Words)];
  HM_UNROLL for (size_t i = 0; i < sizeof levels; ++i) levels[i] =
      (kBits == 3 ? kMxfp4BaseLevels : kMxfp4Levels)[i % 16] + kLargestLevel;
  at.levels = load<Words>(levels);

  const int ahead = std::min<int>(p.count, kBytesAhead / tile_bytes(kBits));
  for (int i = 0; i < p.count; ++i) {
    const bool is_near_end = i + ahead >= p.count;
    const Tiles& later = is_near_end ? p.next : p.tiles;
    const int soon = i + ahead - (is_near_end ? p.count : 0);
    for (int line = 0; line < scale_bytes; line += 64)
      __builtin_prefetch(later.scales + soon * scale_bytes + line);
    Upcoming upcoming{later.high + soon * tile_bytes(Codes::kHigh),
                      later.low + soon * tile_bytes(Codes::kLow), Codes::kHigh, Codes::kLow};
    read_scales<kBits, kLevels>(p.tiles.scales + i * scale_bytes, format, at);
    const Codes codes{p.tiles.high + i * tile_bytes(Codes::kHigh),
                      p.tiles.low + i * tile_bytes(Codes::kLow)};
    if (p.tokens <= kPackedTokenBlock) {
      multiply_tile<kPackedTokenBlock>(codes, at, 0, p.tokens, upcoming);
    } else {
      alignas(64) uint8_t unpacked[kTileRows * kGroup];
      for (int chunk = 0; chunk < kChunks; ++chunk)
        for (int v = 0; v < kTileVectors; ++v) {
          const ExactChunk<kBits> packed = codes.read(chunk, v);
          HM_UNROLL for (int step = 0; step < kChunkSteps; ++step)
              store(unpacked + (chunk * kChunkSteps + step) * kWordBytes + v * kLanes * 4,
                    codes.finish(packed[step], at.levels));
        }
      multiply_unpacked(UnpackedExact<kLevels>{unpacked}, at, p.tokens, upcoming);
    }
    if (p.along_groups)
      at.x += 1;
    else
      at.out += kTileRows;
  }
}

// The paper's recipe: one token at a time, since it is a baseline for quality alone.
void multiply_open(const OpenTile& open, const Product& p, int tile) {
  for (int t = 0; t < p.tokens; ++t) {
    const ActivationChunks& x = p.chunks[p.x_offsets[t] + (p.along_groups ? tile : 0)];
    float* out = p.out + p.out_offsets[t] + (p.along_groups ? 0 : tile * kTileRows);
    Floats totals[kTileVectors] = {};
    _Pragma("GCC unroll 1") for (int span = 0; span < kOpenSpans; ++span) {
      const int chunk = span / 2;
      const float x_sum = span % 2 ? x.sums[chunk] - x.first_halves[chunk] : x.first_halves[chunk];
      HM_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        Ints sum{};
        HM_UNROLL for (int i = 0; i < kOpenSpan / 4; ++i) {
          const int step = span * kOpenSpan / 4 + i;
          sum = dot(sum, load<Words>(open.codes[step][v * kLanes]),
                    Words{} + load<uint32_t>(x.codes + step * 4));
        }
        totals[v] += __builtin_convertvector(widen(sum), Floats) * x.scales[chunk] *
                         load<Floats>(&open.scales[span][v * kLanes]) -
                     load<Floats>(&open.offsets[span][v * kLanes]) * x_sum;
      }
    }
    HM_UNROLL for (int v = 0; v < kTileVectors; ++v)
        store(out + v * kLanes, load<Floats>(out + v * kLanes) + totals[v]);
  }
}

void multiply_int4(const Product& p) {
  const int bits = p.tiles.high_bits + p.tiles.low_bits;
  if (bits == 4) return multiply_exact<4, false>(p);
  return bits == 3 ? multiply_exact<3, false>(p) : multiply_exact<1, false>(p);
}

void multiply_mxfp4(const Product& p) {
  return p.tiles.low_bits ? multiply_exact<4, true>(p) : multiply_exact<3, true>(p);
}
