// Shuffles, and the scales of 4-bit rows. Included inside a target stretch, after vector_chunks.h.

constexpr int kVectorBytes = sizeof(Words), kPieces = kLanes / 4;
constexpr int kWide = kSteps;  // as many dots as any caller has

template <class Element>
struct VectorOf {
  typedef Element type __attribute__((vector_size(kVectorBytes)));
};

// Element i comes from place Order::of(i) of a and b, laid end to end.
template <class Element, class Order, int... kIndex>
HM_INLINE Words shuffle_with(Words a, Words b, std::integer_sequence<int, kIndex...>) {
  using Vector = typename VectorOf<Element>::type;
  // As floats, words from two vectors take AVX2 one instruction and not three.
  using Moved = std::conditional_t<sizeof(Element) == 4, Floats, Vector>;
#if defined(__clang__)
  return Words(__builtin_shufflevector(Moved(a), Moved(b), Order::of(kIndex)...));
#else
  return Words(__builtin_shuffle(Moved(a), Moved(b), Vector{Element(Order::of(kIndex))...}));
#endif
}

template <class Element, class Order>
HM_INLINE Words shuffle(Words a, Words b) {
  return shuffle_with<Element, Order>(
      a, b, std::make_integer_sequence<int, kVectorBytes / sizeof(Element)>());
}

// These two stay within each piece of 16 bytes. One half of a and of b, element by element:
template <int kSize, int kHalf>
struct Zip {
  static constexpr int kCount = 16 / kSize;
  static constexpr int of(int i) {
    return i % 2 * kVectorBytes / kSize + i / kCount * kCount + kHalf * kCount / 2 + i % kCount / 2;
  }
};
// The even or the odd words of a, then those of b:
template <int kParity>
struct Unzip {
  static constexpr int of(int i) { return i % 4 / 2 * kLanes + i / 4 * 4 + i % 2 * 2 + kParity; }
};
template <int kParity>
struct EveryOther {
  static constexpr int of(int i) { return 2 * i + kParity; }
};
template <int kTimes>
struct Repeat {
  static constexpr int of(int i) { return i / kTimes; }
};
struct ByWordThenPiece {
  static constexpr int of(int i) { return i % kPieces * 4 + i / kPieces; }
};

// Calls Kernel<type>::run, so that no loop branches on the type.
template <template <ScaleType> class Kernel, class... Arguments>
HM_INLINE void with_type(ScaleType type, Arguments&&... arguments) {
  using enum ScaleType;
  if (type == kByte) return Kernel<kByte>::run(arguments...);
  if (type == kE8M0) return Kernel<kE8M0>::run(arguments...);
  if (type == kFloat16) return Kernel<kFloat16>::run(arguments...);
  return type == kBfloat16 ? Kernel<kBfloat16>::run(arguments...)
                           : Kernel<kFloat32>::run(arguments...);
}

// NVFP4's bytes are the upper bits of an fp16, less its sign.
HM_INLINE Floats byte_scales(Words bytes) { return Floats(bytes << 20) * 0x1p112f; }

template <ScaleType kType>
HM_INLINE Floats load_scales(const uint8_t* scales, int index) {
  if (kType == ScaleType::kByte) return byte_scales(widen_bytes(scales + index));
  if (kType == ScaleType::kE8M0) return Floats(widen_bytes(scales + index) << 23);
  return exact_scales(scales, index, kType);
}

HM_INLINE Floats load_middles(const uint8_t* zeros, int index) {
  return __builtin_convertvector(Ints(widen_bytes(zeros + index) << 1), Floats);
}

// Of kLanes chunks or columns.
struct ChunkScales {
  Floats scales;
  union {
    Floats middles;
    Floats late_scales;  // where each half of a chunk has its own
  };
};

// For `count` groups of four gate or up rows. Past a row's end come others' scales or zero points,
// which read as finite numbers and meet zeros. `out` is [kPieces groups][row].
template <ScaleType kType>
struct ReadFourRows {
  static void run(const RowProduct& p, const uint8_t* rows, int first_group, int count,
                  ChunkScales (*out)[4]) {
    if (kType == ScaleType::kByte) return read_halves(p, rows, first_group, count, out);
    if (p.scales.spans == 1) return read<1>(p, rows, first_group, count, out);
    return p.scales.spans == 2 ? read<2>(p, rows, first_group, count, out)
                               : read<kChunks>(p, rows, first_group, count, out);
  }

  HM_INLINE static void read_halves(const RowProduct& p, const uint8_t* rows, int first_group,
                                    int count, ChunkScales (*out)[4]) {
    const uint8_t* starts[4];
    HM_UNROLL for (int i = 0; i < 4; ++i) starts[i] =
        p.scales.scales + (rows[i] * p.groups + first_group) * kMaxSpans;
    for (int at = 0; at < count * kMaxSpans; at += kPieces * kMaxSpans, ++out) {
      HM_UNROLL for (int i = 0; i < 4; ++i) {
        const Words pairs = widen_shorts(starts[i] + at);
        (*out)[i].scales = byte_scales(pairs & 0xff),
        (*out)[i].late_scales = byte_scales(pairs >> 8);
      }
    }
  }

  template <int kSpans>
  HM_INLINE static void read(const RowProduct& p, const uint8_t* rows, int first_group, int count,
                             ChunkScales (*out)[4]) {
    const RowScales stored = p.scales;
    const Floats middle = Floats{} + float(p.reading.middle);
    int starts[4];
    HM_UNROLL for (int i = 0; i < 4; ++i) starts[i] = (rows[i] * p.groups + first_group) * kSpans;
    for (int at = 0; at < count * kSpans; at += kPieces * kSpans, ++out) {
      HM_UNROLL for (int i = 0; i < 4; ++i)(*out)[i].scales =
          by_chunk<kSpans>(load_scales<kType>(stored.scales, starts[i] + at));
      if (stored.zeros)
        HM_UNROLL for (int i = 0; i < 4; ++i)(*out)[i].middles =
            by_chunk<kSpans>(load_middles(stored.zeros, starts[i] + at));
      else
        HM_UNROLL for (int i = 0; i < 4; ++i)(*out)[i].middles = middle;
    }
  }

  template <int kSpans>
  HM_INLINE static Floats by_chunk(Floats values) {
    return Floats(shuffle<uint32_t, Repeat<kChunks / kSpans>>(Words(values), Words(values)));
  }
};

// For one vector of each stream of down's sums. With no zero points, the middles are 1.
template <ScaleType kType>
struct ReadColumns {
  static void run(const RowSum& p, int span, int column, ChunkScales* out) {
    const RowScales stored = p.scales;
    const int columns = p.groups * kGroup / kStreams;
    // Half a vector is loaded with what comes before it, since nothing may come after.
    const bool is_half = kLanes > 8 && column + kLanes > columns;
    const int first = span * kStreams * columns + column - is_half * kLanes / 2;
    HM_UNROLL for (int i = 0; i < kStreams; ++i) out[i].scales =
        load_scales<kType>(stored.scales, first + i * columns);
    if (stored.zeros)
      HM_UNROLL for (int i = 0; i < kStreams; ++i) out[i].middles =
          load_middles(stored.zeros, first + i * columns);
    else
      HM_UNROLL for (int i = 0; i < kStreams; ++i) out[i].middles = Floats{} + 1;
    for (int i = 0; is_half && i < kStreams; ++i)
      out[i] = {partners<kLanes / 2>(out[i].scales, kEveryLane),
                {partners<kLanes / 2>(out[i].middles, kEveryLane)}};
  }
};

// It is also the first to read a block's scales, so it asks for them ahead.
template <ScaleType kType>
struct SquareScales {
  static void run(const uint8_t* scales, int rows, int count, float* out) {
    constexpr int kSize = Format{.scale_type = kType}.scale_size();
    const int whole = count / kLanes * kLanes;
    Ints is_left;
    HM_UNROLL for (int i = 0; i < kLanes; ++i) is_left[i] = -(whole + i < count);
    for (int row = 0; row < rows; ++row, scales += count * kSize) {
      Floats sums =
          whole < count ? Floats(Ints(load_scales<kType>(scales, whole)) & is_left) : Floats{};
      sums *= sums;
      for (int i = 0; i < whole; i += kLanes) {
        __builtin_prefetch(scales + i * kSize + kScaleBytesAhead);
        sums += load_scales<kType>(scales, i) * load_scales<kType>(scales, i);
      }
      out[row] = sum_of_lanes(sums) * (1.f / count);
    }
  }
};

void square_scales(const RowScales& stored, int rows, int count, float* out) {
  with_type<SquareScales>(stored.type, stored.scales, rows, count, out);
}
