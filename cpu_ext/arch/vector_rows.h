// From the rows of planes to levels, and the product of gate/up rows. Included inside a target
// stretch, after vector_chunks.h and after the instruction set has also defined:
//   kSumVectors, kSumTokens         the sums that fit in registers: vectors for each of so many
//   tokens load_pieces(addresses, offset)  16 bytes from each of kPieces addresses
//   kLookUpBits, look_up_low_bits(table, bytes)  each byte from the table, by its low 4 or 6 bits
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
struct FourTimes {
  static constexpr int of(int i) { return i / 4; }
};
struct ByWordThenPiece {
  static constexpr int of(int i) { return i % kPieces * 4 + i / kPieces; }
};

// A byte's four weights are its steps. Each plane gives two vectors of windows, and each of those
// the levels of two steps.
template <bool kIsScaled, int kPlanes>
struct RowCode {
  static constexpr bool kScaled = kIsScaled, kIsJoined = kScaled && kPlanes == 2;
  static constexpr int kDepth = kPlanes, kTables = kScaled ? 1 : kDepth;
  // Six bits hold the windows of two neighbours, so a second table takes the place of a shift.
  static constexpr bool kPairsNeighbours = kLookUpBits == 6 && !kIsJoined;
  Words tables[kTables][2];

  HM_INLINE explicit RowCode(const RowReading& reading) {
    HM_UNROLL for (int i = 0; i < kTables; ++i) {
      tables[i][0] = tables[i][1] = repeat_piece(reading.levels + i);
      if (kPairsNeighbours) tables[i][1] = shuffle<uint8_t, FourTimes>(tables[i][0], tables[i][0]);
    }
  }

  static constexpr int step(int window, int second) {
    return kPairsNeighbours ? 2 * window + second : window + 2 * second;
  }

  HM_INLINE static Words windows(const Words (&planes)[kDepth], int table, int window) {
    if constexpr (kIsJoined) {
      const Words swapped = (planes[0] ^ planes[1] >> 2) & in_every_byte(0x33);
      return window ? planes[0] ^ swapped : planes[1] ^ swapped << 2;
    }
    constexpr int kShift = 2 * step(1, 0);
    const auto rings = VectorOf<uint64_t>::type(planes[table]);
    return Words(!window   ? rings
                 : kScaled ? rings >> kShift
                           : rings >> kShift | rings << (64 - kShift));
  }

  // Levels of several planes never carry from one byte into the next.
  HM_INLINE void add_levels(Words windows, int table, Words& first, Words& second) const {
    const Words low = look_up_low_bits(tables[table][0], windows);
    const Words high =
        look_up_low_bits(tables[table][1], kPairsNeighbours ? windows : windows >> 4);
    first = table ? first + low : low, second = table ? second + high : high;
  }

  HM_INLINE void open(const Words (&planes)[kDepth], Words* steps) const {
    HM_UNROLL for (int window = 0; window < 2; ++window) {
      HM_UNROLL for (int table = 0; table < kTables; ++table) add_levels(
          windows(planes, table, window), table, steps[step(window, 0)], steps[step(window, 1)]);
    }
  }
};

// A row may end in the middle of the widest vectors.
HM_INLINE Words load_columns(const uint8_t* address, bool is_half) {
  if (kVectorBytes <= kGroupBytes || __builtin_expect(!is_half, true)) return load<Words>(address);
  const uint8_t* pieces[] = {address, address + 16, address, address + 16};
  return load_pieces(pieces, 0);
}

// The lines of four rows that go with `at`, or with narrower vectors a share of them.
template <int kDepth>
struct FourRowsAhead {
  // In memory, where a load is cheaper than the vector register that the compiler would take.
  const uint8_t* volatile rows[4 * kDepth];

  HM_INLINE void take(Prefetcher& soon, const uint8_t* own) {
    HM_UNROLL for (auto& row : rows) row = soon.take(own);
  }
  HM_INLINE void ask(int row, ptrdiff_t at) const {
    if (at % kLine != row * kVectorBytes % kLine) return;
    HM_UNROLL for (int d = 0; d < kDepth; ++d)
        __builtin_prefetch(rows[row * kDepth + d] + at, 0, 2);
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

// Spreads so many lines over so many steps of work. The same number at each step, for as long as
// they last, keeps its branches predictable.
template <class Lines>
struct Paced {
  Lines lines;
  int left = 0, each = 0;

  HM_INLINE void allow(int count, int steps) { left = count, each = (count + steps - 1) / steps; }
  HM_INLINE void step() {
    if (left <= 0) return;
    _Pragma("GCC unroll 1") for (int i = std::min(each, left); i > 0; --i) lines.line();
    left -= each;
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
    code.open(halves[0], open.steps), code.open(halves[1], open.steps + 4);
    if constexpr (Code::kScaled) {
      open.scales = Floats(load_pieces(scales[0] + vector * kPieces, group * 16));
      open.middles = has_middles ? Floats(load_pieces(scales[1] + vector * kPieces, group * 16))
                                 : Floats{} + middle;
    }
    return open;
  }
};

// Adds a group's sum of dots to a row's total, which for a 4-bit code is a float. `scales` are
// the group's in InputGroups.
template <bool kScaled>
HM_INLINE Ints add_group(Ints total, Ints sum, const OpenGroup& open, const float* scales) {
  if (!kScaled) return total + sum;
  Floats centred = __builtin_convertvector(sum, Floats) * Floats(repeat_piece(scales));
  asm("" : HM_VECTOR_REGISTER(centred));  // so that every caller fuses the same product
  centred -= open.middles * Floats(repeat_piece(scales + 2 * kChunks));
  asm("" : HM_VECTOR_REGISTER(centred));
  return Ints(Floats(total) + centred * open.scales);
}

template <class Number>
HM_INLINE Words add_pairs(Words a, Words b) {
  return Words(Number(shuffle<uint32_t, Unzip<0>>(a, b)) +
               Number(shuffle<uint32_t, Unzip<1>>(a, b)));
}

// Word i of each piece is the sum of that piece of vector i.
template <class Number>
HM_INLINE Words add_four(const Ints (&vectors)[4]) {
  return add_pairs<Number>(add_pairs<Number>(Words(vectors[0]), Words(vectors[1])),
                           add_pairs<Number>(Words(vectors[2]), Words(vectors[3])));
}

template <bool kScaled>
HM_INLINE void store_tile(const Ints (&totals)[4], float* out) {
  using Number = std::conditional_t<kScaled, Floats, Ints>;
  const Words sums = add_four<Number>(totals);
  store(out,
        __builtin_convertvector(Number(shuffle<uint32_t, ByWordThenPiece>(sums, sums)), Floats));
}

// The dots that a narrow sum holds. A single table's levels are at most 32.
template <class Code>
constexpr int kDotsOf = !kHasNarrowSums      ? kWide
                        : Code::kTables == 1 ? 4
                                             : 1;

// A few tokens and a trellis: four rows' levels go from registers straight into their sums.
template <class Code, int kTokens = kSumTokens / 2>
HM_INLINE void multiply_directly(const RowProduct& p) {
  if constexpr (kTokens > 1)
    if (p.tokens < kTokens) return multiply_directly<Code, kTokens - 1>(p);
  constexpr int kDots = kDotsOf<Code>;
  const Code code(p.reading);
  const ptrdiff_t row_bytes = p.groups * kGroupBytes;
  for (int first = 0; first < p.count; first += 4) {
    FourRowsAhead<Code::kDepth> ahead;
    ahead.take(*p.soon, p.reading.planes[0] + p.rows[first] * row_bytes);
    const uint8_t* rows[4][Code::kDepth];
    HM_UNROLL for (int i = 0; i < 4; ++i) {
      HM_UNROLL for (int d = 0; d < Code::kDepth; ++d) rows[i][d] =
          p.reading.planes[d] + p.rows[first + i] * row_bytes;
    }
    Ints sums[kTokens][4] = {};
    _Pragma("GCC unroll 1") for (size_t at = 0; at < size_t(row_bytes); at += kVectorBytes) {
      const bool is_half = at + kVectorBytes > size_t(row_bytes);
      HM_UNROLL for (int i = 0; i < 4; ++i) {
        ahead.ask(i, at);
        Words planes[Code::kDepth], steps[4];
        HM_UNROLL for (int d = 0; d < Code::kDepth; ++d) planes[d] =
            load_columns(rows[i][d] + at, is_half);
        code.open(planes, steps);
        HM_UNROLL for (int t = 0; t < kTokens; ++t) {
          Ints narrow{};
          Ints& sum = kHasNarrowSums ? narrow : sums[t][i];
          HM_UNROLL for (int step = 0; step < 4; ++step) {
            sum = dot(sum, steps[step], load<Words>(p.x[t][at / kLine].codes[step] + at % kLine));
            if ((step + 1) % kDots == 0) sums[t][i] += widen(narrow), narrow = Ints{};
          }
        }
      }
    }
    HM_UNROLL for (int t = 0; t < kTokens; ++t) {
      Ints totals = Ints(add_four<Ints>(sums[t]));
      if constexpr (kLanes > 4) totals += partners<4>(totals, kEveryLane);
      if constexpr (kLanes > 8) totals += partners<8>(totals, kEveryLane);
      const Floats values = __builtin_convertvector(totals, Floats);
      __builtin_memcpy(p.out[t] + first, &values, 4 * sizeof(float));
    }
  }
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
  const InputGroups* x[kTokens];
  Ints totals[kTokens][kSumVectors];
  HM_UNROLL for (int t = 0; t < kTokens; ++t) {
    x[t] = p.x[first + t] + open.first_group / 2;
    HM_UNROLL for (int v = 0; v < kSumVectors; ++v) totals[t][v] =
        open.first_group ? open.totals[first + t][vector + v] : Ints{};
  }
  _Pragma("GCC unroll 1") for (int group = 0; group < open.count; ++group) {
    const OpenGroup* rows = open.groups[group] + vector;
    Ints narrow[kTokens][kSumVectors] = {}, wide[kTokens][kSumVectors] = {};
    HM_UNROLL for (int step = 0; step < 8; ++step) {
      if (step % 4 == 0) soon.step();
      HM_UNROLL for (int t = 0; t < kTokens; ++t) {
        const Words codes = repeat_piece(x[t][group >> 1].codes[step % 4] +
                                         (group & 1) * kGroupBytes + step / 4 * 16);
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
      HM_UNROLL for (int v = 0; v < kSumVectors; ++v) totals[t][v] = add_group<true>(
          totals[t][v], wide[t][v], rows[v], x[t][group >> 1].scales + (group & 1) * kChunks);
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
    if constexpr (!Code::kScaled)
      if (p.tokens <= kSumTokens / 2) return multiply_directly<Code>(p);
    PackedRows<Code> rows(p);
    OpenRows open;
    // For each group of a tile: one step as each vector is unpacked, and two as it is multiplied.
    const int blocks = (p.tokens + kSumTokens - 1) / kSumTokens * (4 / kSumVectors);
    Paced<Prefetcher> soon{*p.soon};
    for (int first = 0; first < p.count; first += kProductRows) {
      rows.go_to(p, first);
      for (open.first_group = 0; open.first_group < p.groups; open.first_group += kOpenGroups) {
        open.count = std::min(kOpenGroups, p.groups - open.first_group);
        soon.allow(open.count * 2 * kPieces * Code::kDepth, open.count * (4 + 2 * blocks));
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
