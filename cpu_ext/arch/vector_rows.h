// From the rows of planes to levels, and the product of gate/up rows. Included inside a target
// stretch, after vector_scales.h and after the instruction set has also defined:
//   kSumVectors, kSumTokens         the sums that fit in registers: vectors for so many tokens
//   load_pieces(addresses, offset)  16 bytes from each of kPieces addresses
//   look_up_low_bits(table, bytes)  each byte from the table, by its low kLookUpBits: 4 or 6
//   repeat_piece(address)           16 bytes, kPieces times

// A byte's four weights are its steps. Each plane gives two vectors of windows, and each of those
// the levels of two steps.
template <bool kIsScaled, int kPlanes, bool kIsHalved = false>
struct RowCode {
  // Each half of a chunk of gate or up has its own scale.
  static constexpr bool kHalved = kIsHalved;
  static constexpr bool kScaled = kIsScaled, kIsJoined = kScaled && kPlanes == 2;
  static constexpr int kDepth = kPlanes, kTables = kScaled ? 1 : kDepth;
  // Where a look-up sees the windows of two neighbours, a second table takes the place of a shift.
  static constexpr bool kPairsNeighbours = (kLookUpBits == 6 || kScaled) && !kIsJoined;
  Words tables[kTables][2];

  HM_INLINE explicit RowCode(const RowReading& reading) {
    HM_UNROLL for (int i = 0; i < kTables; ++i) {
      tables[i][0] = tables[i][1] = repeat_piece(reading.levels + i);
      if (kPairsNeighbours) tables[i][1] = shuffle<uint8_t, Repeat<4>>(tables[i][0], tables[i][0]);
    }
  }

  static constexpr int step(int window, int second) {
    return kPairsNeighbours ? 2 * window + second : window + 2 * second;
  }

  HM_INLINE static Words windows(const Words (&planes)[kDepth], int table, int window) {
    if constexpr (kIsJoined) {
      const Words high = window ? planes[0] : planes[0] << 2,
                  low = window ? planes[1] >> 2 : planes[1];
      return low ^ ((high ^ low) & in_every_byte(0xcc));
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

// The lines of four rows that go with `at`. With narrower vectors, `ask` takes a share of them.
template <int kDepth>
struct FourRowsAhead {
  // In memory, where a load is cheaper than the vector register that the compiler would take.
  const uint8_t* volatile rows[4 * kDepth];

  HM_INLINE void take(Prefetcher& soon, const uint8_t* own) {
    HM_UNROLL for (auto& row : rows) row = soon.take(own);
  }
  HM_INLINE void ask(size_t row, size_t at) const {
    if (at % kLine == row * kVectorBytes % kLine) ask_line(row, at);
  }
  HM_INLINE void ask_line(size_t row, size_t at) const {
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
  ChunkScales scales;
};

// A tile is four vectors of rows.
constexpr int kProductRows = 4 * kPieces;
static_assert(kRowTile % kProductRows == 0);

// A 4-bit code's total, with the sums of some chunks' dots added.
HM_INLINE Floats add_chunks(Floats total, Ints sums, const ChunkScales& w, Floats x_scales,
                            Floats x_sums) {
  Floats centred = __builtin_convertvector(sums, Floats) * x_scales;
  asm("" : HM_VECTOR_REGISTER(centred));  // so that every caller fuses the same product
  centred -= w.middles * x_sums;
  asm("" : HM_VECTOR_REGISTER(centred));
  return total + centred * w.scales;
}

// The same for halves, whose sums are centred already. Their products are exact, fused or not.
HM_INLINE Floats add_halves(Floats total, Ints early, Ints late, const ChunkScales& w,
                            Floats x_scales) {
  Floats both = __builtin_convertvector(early, Floats) * w.scales +
                __builtin_convertvector(late, Floats) * w.late_scales;
  asm("" : HM_VECTOR_REGISTER(both));
  return total + both * x_scales;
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

// Of four rows, each in one vector. Pieces are added in order, as they are for many tokens.
template <class Number>
HM_INLINE void store_four(const Ints (&totals)[4], float* out) {
  Number sums = Number(add_four<Number>(totals));
  const Number pieces = sums;
  if constexpr (kPieces > 1) sums += partners<4>(pieces, kEveryLane);
  if constexpr (kPieces > 2)
    sums = sums + partners<8>(pieces, kEveryLane) + partners<12>(pieces, kEveryLane);
  const Floats values = __builtin_convertvector(sums, Floats);
  __builtin_memcpy(out, &values, 4 * sizeof(float));
}

// The dots that a narrow sum holds: a run of kLargestRun, or two with one plane's smaller levels.
// No sum runs on past a scale.
template <class Code>
constexpr int kDotsOf = Code::kHalved                          ? 4
                        : !kHasNarrowSums                      ? kWide
                        : Code::kTables == 1 && !Code::kScaled ? 8
                                                               : 4;

// With few registers, x is better read again for each row than kept.
HM_INLINE const int8_t* anew(const int8_t* codes) {
  if (kHasNarrowSums) asm volatile("" : "+r"(codes));
  return codes;
}

// A line of a trellis's row for each plane, times each token. `left` bytes of it start at `at`.
// Past its end they are read again, and meet zeros.
template <class Code, int kTokens>
HM_INLINE void multiply_line(const Code& code, const RowProduct& p, const uint8_t* const* row,
                             size_t at, size_t left, Ints (&sums)[kTokens]) {
  const size_t group = at / kLine * 2;
  const int8_t* x[kTokens];
  HM_UNROLL for (int t = 0; t < kTokens; ++t) x[t] =
      anew(p.x[t][group / 4].codes + piece_place(group, 0, 0, false));
  Ints narrow[kTokens] = {};
  HM_UNROLL for (size_t part = 0; part < kLine; part += kVectorBytes) {
    Words planes[Code::kDepth], steps[4];
    HM_UNROLL for (int d = 0; d < Code::kDepth; ++d) planes[d] =
        load_columns(row[d] + at + part % left, left < kVectorBytes);
    code.open(planes, steps);
    HM_UNROLL for (int t = 0; t < kTokens; ++t) {
      Ints& sum = kHasNarrowSums ? narrow[t] : sums[t];
      HM_UNROLL for (int step = 0; step < 4; ++step) sum =
          dot(sum, steps[step], load<Words>(x[t] + part + step * kLine));
      if ((part / kVectorBytes + 1) * 4 % kDotsOf<Code> == 0 && kHasNarrowSums)
        sums[t] += widen(sum), sum = Ints{};
    }
  }
}

// Two vectors of a row, dealt out so that each lane has the two halves of one chunk.
HM_INLINE void deal_chunks(const uint8_t* row, size_t left, Words& first, Words& second) {
  if constexpr (kPieces <= 2) {
    const uint8_t* groups[] = {row, row + kGroupBytes % left};
    const Words a = load_pieces(groups, 0), b = load_pieces(groups, 16);
    first = shuffle<uint32_t, Unzip<0>>(a, b), second = shuffle<uint32_t, Unzip<1>>(a, b);
  } else {
    const Words a = load_columns(row, left < kVectorBytes);
    const Words b =
        left > kVectorBytes ? load_columns(row + kVectorBytes, left < 2 * kVectorBytes) : a;
    first = shuffle<uint32_t, EveryOther<0>>(a, b), second = shuffle<uint32_t, EveryOther<1>>(a, b);
  }
}

// As `multiply_line`, for two vectors of a 4-bit code.
template <class Code, int kTokens>
HM_INLINE void multiply_chunks(const Code& code, const RowProduct& p, const uint8_t* const* row,
                               const ChunkScales& scales, size_t at, size_t left,
                               Ints (&sums)[kTokens]) {
  const size_t group = at / kGroupBytes, chunk = group % 4 * kChunks;
  Words halves[2][Code::kDepth];
  HM_UNROLL for (int d = 0; d < Code::kDepth; ++d)
      deal_chunks(row[d] + at, left, halves[0][d], halves[1][d]);
  Ints wide[2][kTokens];
  HM_UNROLL for (int half = 0; half < 2; ++half) {
    Words steps[4];
    code.open(halves[half], steps);
    HM_UNROLL for (int t = 0; t < kTokens; ++t) {
      const int8_t* x = anew(p.x[t][group / 4].codes + piece_place(group, 0, 0, true));
      Ints dots{};
      HM_UNROLL for (int step = 0; step < 4; ++step) dots =
          dot(dots, steps[step], load<Words>(x + piece_place(0, half, step, true)));
      wide[half][t] = widen(dots);
    }
  }
  HM_UNROLL for (int t = 0; t < kTokens; ++t) {
    const InputGroups& x = p.x[t][group / 4];
    const Floats total = Floats(sums[t]), x_scales = load<Floats>(x.scales + chunk);
    if constexpr (Code::kHalved)
      sums[t] = Ints(add_halves(total, wide[0][t] + load<Ints>(x.starts[0] + chunk),
                                wide[1][t] + load<Ints>(x.starts[1] + chunk), scales, x_scales));
    else
      sums[t] = Ints(add_chunks(total, wide[0][t] + wide[1][t], scales, x_scales,
                                load<Floats>(x.sums + chunk)));
  }
}

template <class Code, int kTokens>
HM_INLINE void multiply_four(const Code& code, const RowProduct& p,
                             const uint8_t* const (&rows)[4][Code::kDepth],
                             const FourRowsAhead<Code::kDepth>& ahead, const ChunkScales* scales,
                             size_t at, size_t left, Ints (&sums)[4][kTokens]) {
  HM_UNROLL for (int i = 0; i < 4; ++i) {
    if (2 * kVectorBytes >= kLine || at % kLine == 0) ahead.ask_line(i, at);
    if constexpr (Code::kScaled) {
      if (kVectorBytes == kLine) ahead.ask_line(i, at + kLine);
      multiply_chunks(code, p, rows[i], scales[i], at, left, sums[i]);
    } else {
      multiply_line(code, p, rows[i], at, left, sums[i]);
    }
  }
}

// A few tokens: four rows' levels go from registers straight into their sums. Narrow sums are
// seldom added to those, which may therefore stay in memory.
constexpr int kDirectTokens = kHasNarrowSums ? kSumTokens : kSumTokens / 2;

template <class Code, int kTokens = kDirectTokens>
HM_INLINE void multiply_directly(const RowProduct& given) {
  if constexpr (kTokens > 1)
    if (given.tokens < kTokens) return multiply_directly<Code, kTokens - 1>(given);
  constexpr size_t kStep = Code::kScaled ? 2 * kVectorBytes : kLine;
  const RowProduct p = given;
  const Code code(p.reading);
  const size_t row_bytes = p.groups * kGroupBytes;
  for (int first = 0; first < p.count; first += 4) {
    FourRowsAhead<Code::kDepth> ahead;
    ahead.take(*p.soon, p.reading.planes[0] + p.rows[first] * row_bytes);
    const uint8_t* rows[4][Code::kDepth];
    HM_UNROLL for (int i = 0; i < 4; ++i) {
      HM_UNROLL for (int d = 0; d < Code::kDepth; ++d) rows[i][d] =
          p.reading.planes[d] + p.rows[first + i] * row_bytes;
    }
    Ints sums[4][kTokens] = {};
    auto* scales = static_cast<ChunkScales(*)[4]>(p.scratch);
    if (Code::kScaled)
      with_type<ReadFourRows>(p.scales.type, given, p.rows + first, 0, p.groups, scales);
    size_t at = 0;
    _Pragma("GCC unroll 1") for (; at + kStep <= row_bytes; at += kStep, ++scales)
        multiply_four(code, p, rows, ahead, *scales, at, kStep, sums);
    // A line's rest is one group, which the compiler is told.
    if (at < row_bytes)
      multiply_four(code, p, rows, ahead, *scales, at, kStep > kLine ? row_bytes - at : kGroupBytes,
                    sums);
    HM_UNROLL for (int t = 0; t < kTokens; ++t)
        store_four<std::conditional_t<Code::kScaled, Floats, Ints>>(
            {sums[0][t], sums[1][t], sums[2][t], sums[3][t]}, p.out[t] + first);
  }
}

// So many groups of a tile are unpacked at a time, to stay in L1.
constexpr int kOpenGroups = 8;

template <bool kScaled>
struct OpenRows {
  // Floats must be added as `multiply_directly` adds them, where a piece has every so many groups.
  static constexpr int kParts = kScaled ? kPieces : 1;
  OpenGroup groups[kOpenGroups][4];
  Ints totals[kMaxRowTokens][kParts][4];
  int first_group, count;

  template <class Code>
  HM_INLINE void unpack(const Code& code, const RowProduct& p, const uint8_t* rows, int vector,
                        Paced<Prefetcher>& soon) {
    const uint8_t *planes[Code::kDepth][kPieces], *scale_rows[kPieces];
    ChunkScales scales[kOpenGroups / kPieces][4];
    if (kScaled)
      with_type<ReadFourRows>(p.scales.type, p, rows + vector * kPieces / 4 * 4, first_group, count,
                              scales);
    HM_UNROLL for (int i = 0; i < kPieces; ++i) {
      const int row = vector * kPieces + i;
      HM_UNROLL for (int d = 0; d < Code::kDepth; ++d) planes[d][i] =
          p.reading.planes[d] + (rows[row] * p.groups + first_group) * kGroupBytes;
      scale_rows[i] = reinterpret_cast<const uint8_t*>(scales[0] + row % 4);
    }
    _Pragma("GCC unroll 1") for (ptrdiff_t group = 0; group < count; ++group) {
      Words halves[2][Code::kDepth], steps[8];
      HM_UNROLL for (int d = 0; d < Code::kDepth; ++d) {
        const Words a = load_pieces(planes[d], group * kGroupBytes),
                    b = load_pieces(planes[d], group * kGroupBytes + 16);
        halves[0][d] = kScaled ? shuffle<uint32_t, Unzip<0>>(a, b) : a;
        halves[1][d] = kScaled ? shuffle<uint32_t, Unzip<1>>(a, b) : b;
      }
      code.open(halves[0], steps), code.open(halves[1], steps + 4);
      OpenGroup& open = groups[group][vector];
      HM_UNROLL for (int step = 0; step < 8; ++step) open.steps[step] = steps[step];
      if constexpr (kScaled) {
        const ptrdiff_t at = group / kPieces * sizeof scales[0] + group % kPieces * 16;
        open.scales = {Floats(load_pieces(scale_rows, at)),
                       {Floats(load_pieces(scale_rows, at + kVectorBytes))}};
      }
      soon.step();
    }
  }

  HM_INLINE void store_totals(int token, float* out) const {
    using Number = std::conditional_t<kScaled, Floats, Ints>;
    Number sums = Number(add_four<Number>(totals[token][0]));
    HM_UNROLL for (int part = 1; part < kParts; ++part) sums +=
        Number(add_four<Number>(totals[token][part]));
    store(out, __builtin_convertvector(
                   Number(shuffle<uint32_t, ByWordThenPiece>(Words(sums), Words(sums))), Floats));
  }
};

template <int kTokens, bool kScaled, bool kHalved, int kDots>
HM_INLINE void multiply_tokens(OpenRows<kScaled>& open, const RowProduct& p, int first, int vector,
                               Paced<Prefetcher>& soon) {
  constexpr bool kRuns = kDots == kWide && !kScaled;  // a sum can run on from group to group
  const InputGroups* x[kTokens];
  Ints totals[kTokens][kSumVectors];
  HM_UNROLL for (int t = 0; t < kTokens; ++t) {
    x[t] = p.x[first + t] + open.first_group / 4;
    HM_UNROLL for (int v = 0; v < kSumVectors; ++v) totals[t][v] =
        open.totals[first + t][0][vector + v];
  }
  _Pragma("GCC unroll 1") for (size_t group = 0; group < size_t(open.count); ++group) {
    const OpenGroup* rows = open.groups[group] + vector;
    const size_t place = piece_place(group, 0, 0, kScaled);
    Ints narrow[kTokens][kSumVectors] = {}, wide[kTokens][kSumVectors] = {};
    HM_UNROLL for (int step = 0; step < 8; ++step) {
      if (step % 4 == 0) soon.step();
      HM_UNROLL for (int t = 0; t < kTokens; ++t) {
        const Words codes = repeat_piece(x[t][group / 4].codes + place +
                                         piece_place(0, step / 4, step % 4, kScaled));
        HM_UNROLL for (int v = 0; v < kSumVectors; ++v) {
          Ints& sum = kRuns ? totals[t][v] : narrow[t][v];
          sum = dot(sum, rows[v].steps[step], codes);
          if (!kRuns && (step + 1) % std::min(kDots, 8) == 0 && !(kHalved && step == 7))
            (kScaled ? wide : totals)[t][v] += widen(sum), sum = Ints{};
        }
      }
    }
    if (!kScaled) continue;
    HM_UNROLL for (int t = 0; t < kTokens; ++t) {
      const InputGroups& own = x[t][group / 4];
      const Floats scales = Floats(repeat_piece(own.scales + group % 4 * kChunks));
      const Floats sums = Floats(repeat_piece(own.sums + group % 4 * kChunks));
      Ints* kept = open.totals[first + t][group % open.kParts] + vector;
      const Ints early = Ints(repeat_piece(own.starts[0] + group % 4 * kChunks));
      const Ints late = Ints(repeat_piece(own.starts[1] + group % 4 * kChunks));
      HM_UNROLL for (int v = 0; v < kSumVectors; ++v) kept[v] =
          Ints(kHalved ? add_halves(Floats(kept[v]), wide[t][v] + early, widen(narrow[t][v]) + late,
                                    rows[v].scales, scales)
                       : add_chunks(Floats(kept[v]), wide[t][v], rows[v].scales, scales, sums));
    }
  }
  if (kScaled) return;
  HM_UNROLL for (int t = 0; t < kTokens; ++t) {
    HM_UNROLL for (int v = 0; v < kSumVectors; ++v) open.totals[first + t][0][vector + v] =
        totals[t][v];
  }
}

// Whole blocks of kTokens tokens, then one smaller block.
template <int kTokens, bool kScaled, bool kHalved, int kDots>
__attribute__((noinline)) void multiply_open_rows(OpenRows<kScaled>& open, const RowProduct& p,
                                                  int first, Paced<Prefetcher>& paced) {
  Paced<Prefetcher> soon = paced;
  for (; first + kTokens <= p.tokens; first += kTokens)
    _Pragma("GCC unroll 1") for (int vector = 0; vector < 4; vector += kSumVectors)
        multiply_tokens<kTokens, kScaled, kHalved, kDots>(open, p, first, vector, soon);
  paced = soon;
  if constexpr (kTokens > 1)
    if (first < p.tokens)
      multiply_open_rows<kTokens - 1, kScaled, kHalved, kDots>(open, p, first, paced);
}

template <class Code>
struct MultiplyRows {
  static void run(const RowProduct& p) {
    if (p.tokens <= kDirectTokens) return multiply_directly<Code>(p);
    const Code code(p.reading);
    OpenRows<Code::kScaled> open;
    // For each group of a tile: one step as each vector is unpacked, and two as it is multiplied.
    const int blocks = (p.tokens + kSumTokens - 1) / kSumTokens * (4 / kSumVectors);
    Paced<Prefetcher> soon{*p.soon};
    for (int first = 0; first < p.count; first += kProductRows) {
      std::memset(open.totals, 0, p.tokens * sizeof open.totals[0]);
      for (open.first_group = 0; open.first_group < p.groups; open.first_group += kOpenGroups) {
        open.count = std::min(kOpenGroups, p.groups - open.first_group);
        soon.allow(open.count * 2 * kPieces * Code::kDepth, open.count * (4 + 2 * blocks));
        _Pragma("GCC unroll 1") for (int v = 0; v < 4; ++v)
            open.unpack(code, p, p.rows + first, v, soon);
        multiply_open_rows<kSumTokens, Code::kScaled, Code::kHalved, kDotsOf<Code>>(open, p, 0,
                                                                                    soon);
      }
      for (int t = 0; t < p.tokens; ++t) open.store_totals(t, p.out[t] + first);
    }
    *p.soon = soon.lines;
  }
};

void multiply_rows(const RowProduct& p) {
  if (p.scales.spans == kMaxSpans)
    return p.reading.depth == 1 ? MultiplyRows<RowCode<true, 1, true>>::run(p)
                                : MultiplyRows<RowCode<true, 2, true>>::run(p);
  with_code<MultiplyRows>(p.scales.scales, p.reading.depth, p);
}
