// From the rows of planes to levels, and the product of gate/up rows. Included inside a target
// stretch, after vector_chunks.h and after the instruction set has also defined:
//   kSumVectors, kSumTokens         the sums that fit in registers: vectors for each of so many
//   tokens load_pieces(addresses, offset)  16 bytes from each of kPieces addresses
//   repeat_piece(address)           16 bytes, kPieces times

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
struct ByWordThenPiece {
  static constexpr int of(int i) { return i % kPieces * 4 + i / kPieces; }
};

template <bool kIsScaled, int kPlanes>
struct RowCode {
  static constexpr bool kScaled = kIsScaled;
  static constexpr int kDepth = kPlanes, kTables = kScaled ? 1 : kDepth;
  Words tables[kTables];

  HM_INLINE explicit RowCode(const RowReading& reading) {
    HM_UNROLL for (int i = 0; i < kTables; ++i) tables[i] = repeat_piece(reading.levels + i);
  }

  // What to look up for each byte's even or odd weights, one in each nibble.
  HM_INLINE static Words nibbles(const Words (&planes)[kDepth], int table, int parity) {
    if constexpr (kScaled && kDepth == 2) {
      const Words swapped = (planes[0] ^ planes[1] >> 2) & in_every_byte(0x33);
      return parity ? planes[0] ^ swapped : planes[1] ^ swapped << 2;
    }
    const auto rings = VectorOf<uint64_t>::type(planes[table]);
    return Words(!parity ? rings : kScaled ? rings >> 2 : rings >> 2 | rings << 62);
  }

  // Levels of several planes never carry from one byte into the next.
  HM_INLINE void add_levels(Words nibbles, int table, Words& first, Words& second) const {
    const Words low = look_up(tables[table], nibbles & in_every_byte(15));
    const Words high = look_up(tables[table], nibbles >> 4 & in_every_byte(15));
    first = table ? first + low : low, second = table ? second + high : high;
  }
};

// Calls Kernel<RowCode>::run.
template <template <class> class Kernel, class... Arguments>
HM_INLINE void with_code(bool is_scaled, int depth, Arguments&&... arguments) {
  if (is_scaled)
    return depth == 1 ? Kernel<RowCode<true, 1>>::run(arguments...)
                      : Kernel<RowCode<true, 2>>::run(arguments...);
  if (depth == 1) return Kernel<RowCode<false, 1>>::run(arguments...);
  return depth == 2 ? Kernel<RowCode<false, 2>>::run(arguments...)
                    : Kernel<RowCode<false, 3>>::run(arguments...);
}

// Spreads so many lines evenly over so many steps of work.
template <class Lines>
struct Paced {
  Lines lines;
  int count, steps, owed = 0;

  HM_INLINE void step() {
    for (owed += count; owed >= steps; owed -= steps) lines.line();
  }
};

// One group of kPieces rows. Each piece is one row's, and for a 4-bit code each lane one chunk's.
struct OpenGroup {
  Words steps[8];
  Floats scales, middles;
};

// A tile is four vectors of rows.
constexpr int kProductRows = 4 * kPieces;
static_assert(kRowTile % kProductRows == 0);

template <class Code>
struct PackedRows {
  Code code;
  const uint8_t *planes[Code::kDepth][kProductRows], *scales[2][kProductRows];
  bool has_middles;
  float middle;

  HM_INLINE PackedRows(const RowProduct& p)
      : code(p.reading), has_middles(p.middles), middle(p.reading.middle) {}

  HM_INLINE void go_to(const RowProduct& p, int first) {
    HM_UNROLL for (int i = 0; i < kProductRows; ++i) {
      const int start = p.rows[first + i] * p.groups;
      HM_UNROLL for (int d = 0; d < Code::kDepth; ++d) planes[d][i] =
          p.reading.planes[d] + start * kGroupBytes;
      if (!Code::kScaled) continue;
      scales[0][i] = reinterpret_cast<const uint8_t*>(p.scales + start * kChunks);
      if (has_middles) scales[1][i] = reinterpret_cast<const uint8_t*>(p.middles + start * kChunks);
    }
  }

  HM_INLINE OpenGroup operator()(int vector, ptrdiff_t group) const {
    Words halves[2][Code::kDepth];
    HM_UNROLL for (int d = 0; d < Code::kDepth; ++d) {
      const Words a = load_pieces(planes[d] + vector * kPieces, group * kGroupBytes);
      const Words b = load_pieces(planes[d] + vector * kPieces, group * kGroupBytes + 16);
      halves[0][d] = Code::kScaled ? shuffle<uint32_t, Unzip<0>>(a, b) : a;
      halves[1][d] = Code::kScaled ? shuffle<uint32_t, Unzip<1>>(a, b) : b;
    }
    OpenGroup open;
    HM_UNROLL for (int i = 0; i < 4; ++i) {
      Words* steps = open.steps + i / 2 * 4 + i % 2;
      HM_UNROLL for (int table = 0; table < Code::kTables; ++table)
          code.add_levels(Code::nibbles(halves[i / 2], table, i % 2), table, steps[0], steps[2]);
    }
    if constexpr (Code::kScaled) {
      open.scales = Floats(load_pieces(scales[0] + vector * kPieces, group * 16));
      open.middles = has_middles ? Floats(load_pieces(scales[1] + vector * kPieces, group * 16))
                                 : Floats{} + middle;
    }
    return open;
  }
};

// Adds a group's sum of dots to a row's total, which for a 4-bit code is a float.
template <bool kScaled>
HM_INLINE Ints add_group(Ints total, Ints sum, const OpenGroup& open, const ActivationChunks& x) {
  if (!kScaled) return total + sum;
  Floats centred = __builtin_convertvector(sum, Floats) * Floats(repeat_piece(x.scales));
  asm("" : HM_VECTOR_REGISTER(centred));  // so that every caller fuses the same product
  centred -= open.middles * Floats(repeat_piece(x.sums));
  asm("" : HM_VECTOR_REGISTER(centred));
  return Ints(Floats(total) + centred * open.scales);
}

template <class Number>
HM_INLINE Words add_pairs(Words a, Words b) {
  return Words(Number(shuffle<uint32_t, Unzip<0>>(a, b)) +
               Number(shuffle<uint32_t, Unzip<1>>(a, b)));
}

template <bool kScaled>
HM_INLINE void store_tile(const Ints (&totals)[4], float* out) {
  using Number = std::conditional_t<kScaled, Floats, Ints>;
  const Words sums = add_pairs<Number>(add_pairs<Number>(Words(totals[0]), Words(totals[1])),
                                       add_pairs<Number>(Words(totals[2]), Words(totals[3])));
  store(out,
        __builtin_convertvector(Number(shuffle<uint32_t, ByWordThenPiece>(sums, sums)), Floats));
}

// The dots that a narrow sum holds. A single table's levels are at most 32.
template <class Code>
constexpr int kDotsOf = !kHasNarrowSums      ? kWide
                        : Code::kTables == 1 ? 4
                                             : 1;

// One token: levels go from registers straight into its sums.
template <class Code>
HM_INLINE void multiply_lone(const RowProduct& p) {
  constexpr int kDots = kDotsOf<Code>;
  constexpr bool kRuns = kDots == kWide && !Code::kScaled;  // a sum can run along the whole row
  PackedRows<Code> rows(p);
  Prefetcher soon = *p.soon;
  for (int first = 0; first < p.count; first += kProductRows) {
    rows.go_to(p, first);
    Ints totals[4] = {};
    for (int v = 0; v < 4 && first + v * kPieces < p.count; v += 2) {
      Ints sums[2][2] = {};
      _Pragma("GCC unroll 1") for (int group = 0; group < p.groups; ++group) {
        const ActivationChunks& x = p.x[0][group];
        HM_UNROLL for (int i = 0; i < 2; ++i) {
          HM_UNROLL for (int n = 0; n < (kPieces + i) / 2 * Code::kDepth; ++n) soon.line();
          const OpenGroup open = rows(v + i, group);
          Ints wide{}, narrow[2] = {kRuns ? sums[i][0] : Ints{}, kRuns ? sums[i][1] : Ints{}};
          HM_UNROLL for (int step = 0; step < 8; ++step) {
            Ints& sum = narrow[step / 4];
            sum = dot(sum, open.steps[step], repeat_piece(x.codes + 16 * step));
            if (!kRuns && (step + 1) % std::min(kDots, 4) == 0) wide += widen(sum), sum = Ints{};
          }
          if (kRuns)
            sums[i][0] = narrow[0], sums[i][1] = narrow[1];
          else
            sums[i][0] = add_group<Code::kScaled>(sums[i][0], wide, open, x);
        }
      }
      HM_UNROLL for (int i = 0; i < 2; ++i) totals[v + i] = sums[i][0] + sums[i][1];
    }
    store_tile<Code::kScaled>(totals, p.out[0] + first);
  }
  *p.soon = soon;
}

// So many groups of a tile are unpacked at a time, to stay in L1.
constexpr int kOpenGroups = 8;

struct OpenRows {
  OpenGroup groups[kOpenGroups][4];
  Ints totals[kMaxRowTokens][4];
  int first_group, count;
};

template <int kTokens, bool kScaled, int kDots>
HM_INLINE void multiply_tokens(OpenRows& open, const RowProduct& p, int first, int vector,
                               Paced<Prefetcher>& soon) {
  constexpr bool kRuns = kDots == kWide && !kScaled;
  const ActivationChunks* x[kTokens];
  Ints totals[kTokens][kSumVectors];
  HM_UNROLL for (int t = 0; t < kTokens; ++t) {
    x[t] = p.x[first + t] + open.first_group;
    HM_UNROLL for (int v = 0; v < kSumVectors; ++v) totals[t][v] =
        open.first_group ? open.totals[first + t][vector + v] : Ints{};
  }
  _Pragma("GCC unroll 1") for (int group = 0; group < open.count; ++group) {
    const OpenGroup* rows = open.groups[group] + vector;
    Ints narrow[kTokens][kSumVectors] = {}, wide[kTokens][kSumVectors] = {};
    HM_UNROLL for (int step = 0; step < 8; ++step) {
      if (step % 4 == 0) soon.step();
      HM_UNROLL for (int t = 0; t < kTokens; ++t) {
        const Words codes = repeat_piece(x[t][group].codes + 16 * step);
        HM_UNROLL for (int v = 0; v < kSumVectors; ++v) {
          Ints& sum = kRuns ? totals[t][v] : narrow[t][v];
          sum = dot(sum, rows[v].steps[step], codes);
          if (!kRuns && (step + 1) % std::min(kDots, 8) == 0)
            (kScaled ? wide : totals)[t][v] += widen(sum), sum = Ints{};
        }
      }
    }
    if (!kScaled) continue;
    HM_UNROLL for (int t = 0; t < kTokens; ++t) {
      HM_UNROLL for (int v = 0; v < kSumVectors; ++v) totals[t][v] =
          add_group<true>(totals[t][v], wide[t][v], rows[v], x[t][group]);
    }
  }
  HM_UNROLL for (int t = 0; t < kTokens; ++t) {
    HM_UNROLL for (int v = 0; v < kSumVectors; ++v) open.totals[first + t][vector + v] =
        totals[t][v];
  }
}

// Whole blocks of kTokens tokens, then one smaller block.
template <int kTokens, bool kScaled, int kDots>
__attribute__((noinline)) void multiply_open_rows(OpenRows& open, const RowProduct& p, int first,
                                                  Paced<Prefetcher>& paced) {
  Paced<Prefetcher> soon = paced;
  for (; first + kTokens <= p.tokens; first += kTokens)
    _Pragma("GCC unroll 1") for (int vector = 0; vector < 4; vector += kSumVectors)
        multiply_tokens<kTokens, kScaled, kDots>(open, p, first, vector, soon);
  paced = soon;
  if constexpr (kTokens > 1)
    if (first < p.tokens) multiply_open_rows<kTokens - 1, kScaled, kDots>(open, p, first, paced);
}

template <class Code>
struct MultiplyRows {
  static void run(const RowProduct& p) {
    if (p.tokens == 1) return multiply_lone<Code>(p);
    PackedRows<Code> rows(p);
    OpenRows open;
    // For each group of a tile: one step as each vector is unpacked, and two as it is multiplied.
    const int blocks = (p.tokens + kSumTokens - 1) / kSumTokens * (4 / kSumVectors);
    Paced<Prefetcher> soon{*p.soon, kProductRows * Code::kDepth * kGroupBytes / kLine,
                           4 + 2 * blocks};
    for (int first = 0; first < p.count; first += kProductRows) {
      rows.go_to(p, first);
      for (open.first_group = 0; open.first_group < p.groups; open.first_group += kOpenGroups) {
        open.count = std::min(kOpenGroups, p.groups - open.first_group);
        _Pragma("GCC unroll 1") for (int v = 0; v < 4; ++v)
            _Pragma("GCC unroll 1") for (int group = 0; group < open.count; ++group) {
          const OpenGroup own = rows(v, open.first_group + group);
          OpenGroup& kept = open.groups[group][v];
          HM_UNROLL for (int step = 0; step < 8; ++step) kept.steps[step] = own.steps[step];
          if (Code::kScaled) kept.scales = own.scales, kept.middles = own.middles;
          soon.step();
        }
        multiply_open_rows<kSumTokens, Code::kScaled, kDotsOf<Code>>(open, p, 0, soon);
      }
      for (int t = 0; t < p.tokens; ++t)
        store_tile<Code::kScaled>(open.totals[t], p.out[t] + first);
    }
    *p.soon = soon.lines;
  }
};

void multiply_rows(const RowProduct& p) { with_code<MultiplyRows>(p.scales, p.reading.depth, p); }
