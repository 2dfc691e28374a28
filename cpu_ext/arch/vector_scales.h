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
#if defined(__clang__)
  return Words(__builtin_shufflevector(Vector(a), Vector(b), Order::of(kIndex)...));
#else
  return Words(__builtin_shuffle(Vector(a), Vector(b), Vector{Element(Order::of(kIndex))...}));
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

HM_INLINE Floats load_scales(const RowScales& stored, ptrdiff_t index) {
  if (stored.type == ScaleType::kE8M0) return Floats(widen_bytes(stored.scales + index) << 23);
  return exact_scales(stored.scales, index, stored.type);
}

HM_INLINE Floats load_middles(const RowScales& stored, ptrdiff_t index) {
  return __builtin_convertvector(Ints(widen_bytes(stored.zeros + index) << 1), Floats);
}

// Of kLanes chunks of a gate or up row. Past its end they are others', since down's come after.
struct ChunkScales {
  Floats scales, middles;

  ChunkScales() = default;
  HM_INLINE ChunkScales(const RowProduct& p, int row, int group) {
    const ptrdiff_t index = (row * p.groups + group) * p.scales.spans;
    scales = by_chunk(load_scales(p.scales, index), p.scales.spans);
    middles = p.scales.zeros ? by_chunk(load_middles(p.scales, index), p.scales.spans)
                             : Floats{} + float(p.reading.middle);
  }

 private:
  HM_INLINE static Floats by_chunk(Floats values, int spans) {
    const Words words = Words(values);
    if (spans == kChunks) return values;
    return Floats(spans == 1 ? shuffle<uint32_t, Repeat<4>>(words, words)
                             : shuffle<uint32_t, Repeat<2>>(words, words));
  }
};

// It is also the first to read a block's scales, so it asks for them ahead.
void square_scales(const RowScales& given, int rows, int count, float* out) {
  const RowScales stored = given;
  const int size = Format{.scale_type = stored.type}.scale_size();
  Ints lanes;
  HM_UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  for (int row = 0; row < rows; ++row) {
    Floats sums{};
    for (int i = 0; i < count; i += kLanes) {
      __builtin_prefetch(stored.scales + (row * count + i) * size + kScaleBytesAhead);
      const Floats scales = load_scales(stored, row * count + i);
      sums = lanes < count - i ? sums + scales * scales : sums;
    }
    out[row] = sum_of_lanes(sums) / count;
  }
}
