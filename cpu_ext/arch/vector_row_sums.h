// The weighted sum of down rows. Included inside a target stretch, as vector_rows.h is.
//
// The bytes of four rows are interleaved, so that one dot adds four neurons to each of its columns.

#include "arch/vector_rows.h"

using Doubles = double __attribute__((vector_size(2 * kVectorBytes)));

HM_INLINE Ints wide_dot(Ints sums, Words w, Words x) {
  return kHasNarrowSums ? sums + widen(dot(Ints{}, w, x)) : dot(sums, w, x);
}

// One vector of each of four rows.
template <class Code>
struct Quad {
  const Code& code;
  Words words[4][Code::kDepth];

  HM_INLINE Quad(const Code& code, const RowReading& reading, const ptrdiff_t (&starts)[4],
                 ptrdiff_t at, bool is_half)
      : code(code) {
    HM_UNROLL for (int i = 0; i < 4; ++i) {
      HM_UNROLL for (int d = 0; d < Code::kDepth; ++d) words[i][d] =
          load_columns(reading.planes[d] + starts[i] + at, is_half);
    }
  }

  static constexpr int stream(int window, int i) { return i / 2 * 4 + Code::step(window, i % 2); }

  HM_INLINE void open(int window, Words (&levels)[8]) const {
    HM_UNROLL for (int table = 0; table < Code::kTables; ++table) {
      Words n[4];
      HM_UNROLL for (int i = 0; i < 4; ++i) n[i] = Code::windows(words[i], table, window);
      add<0>(n, table, levels), add<1>(n, table, levels + 4);
    }
  }

 private:
  template <int kHalf>
  HM_INLINE void add(const Words (&n)[4], int table, Words* levels) const {
    const Words a = shuffle<uint8_t, Zip<1, kHalf>>(n[0], n[1]);
    const Words b = shuffle<uint8_t, Zip<1, kHalf>>(n[2], n[3]);
    code.add_levels(shuffle<uint16_t, Zip<2, 0>>(a, b), table, levels[0], levels[1]);
    code.add_levels(shuffle<uint16_t, Zip<2, 1>>(a, b), table, levels[2], levels[3]);
  }
};

// `total` plus what a span's sums stand for.
template <bool kScaled>
HM_INLINE Floats add_span(Floats total, Ints sums, const ChunkScales& columns, float scale,
                          float offset) {
  const Floats values = __builtin_convertvector(sums, Floats);
  if (!kScaled) return (values - offset) * scale;
  return total + (values - columns.middles * offset) * (columns.scales * scale);
}

HM_INLINE void add_exactly(double* sums, Floats values) {
  store(sums, load<Doubles>(sums) + __builtin_convertvector(values, Doubles));
}

// One token: rows are read from end to end, and its sums stay in L1.
template <class Code>
struct AddLoneRun {
  // Where registers allow, eight rows at a time halve the traffic of the sums.
  static constexpr int kMostQuads = kLanes == 16 && Code::kTables == 1 ? 2 : 1;

  static void run(const RowSum& p, const RowSum::Run& run) {
    const Code code(run.reading);
    int first = run.first;
    for (; first + 4 * kMostQuads <= run.end; first += 4 * kMostQuads)
      add<kMostQuads>(p, code, run.reading, first);
    if (kMostQuads > 1 && first < run.end) add<1>(p, code, run.reading, first);
  }

  template <int kQuads>
  HM_INLINE static void add(const RowSum& p, const Code& code, const RowReading reading,
                            int first) {
    const size_t row_bytes = p.groups * kGroupBytes;
    Words x[kQuads];
    ptrdiff_t starts[kQuads][4];
    FourRowsAhead<Code::kDepth> ahead[kQuads];
    HM_UNROLL for (int q = 0; q < kQuads; ++q) {
      x[q] = Words{} + load<uint32_t>(p.tokens[0].codes + first + 4 * q);
      HM_UNROLL for (int i = 0; i < 4; ++i) starts[q][i] = p.rows[first + 4 * q + i] * row_bytes;
      ahead[q].take(*p.soon, reading.planes[0] + starts[q][0]);
    }
    Ints* stored = static_cast<Ints*>(p.scratch);
    for (size_t at = 0; at < row_bytes; at += kVectorBytes, stored += kStreams) {
      Ints sums[kStreams];
      HM_UNROLL for (int q = 0; q < kQuads; ++q) {
        const Quad<Code> quad(code, reading, starts[q], at, at + kVectorBytes > row_bytes);
        HM_UNROLL for (int window = 0; window < 2; ++window) {
          ahead[q].ask(2 * window, at), ahead[q].ask(2 * window + 1, at);
          Words levels[8];
          quad.open(window, levels);
          HM_UNROLL for (int i = 0; i < 8; ++i) {
            const int stream = quad.stream(window, i);
            (q + 1 < kQuads ? sums : stored)[stream] =
                wide_dot((q ? sums : stored)[stream], levels[i], x[q]);
          }
        }
      }
    }
  }
};

template <bool kScaled>
HM_INLINE void add_lone(const RowSum& p) {
  const int length = stream_length(p.groups), columns = p.groups * kGroup / kStreams;
  Ints* const sums = static_cast<Ints*>(p.scratch);
  Floats* const totals = static_cast<Floats*>(p.scratch) + length * kStreams / kLanes;
  std::memset(sums, 0, length * kStreams * sizeof(int32_t));
  int span = 0;
  for (const RowSum::Run& run : p.runs) {
    with_code<AddLoneRun>(kScaled, run.reading.depth, p, run);
    if (!run.ends_span) continue;
    const bool is_last = &run == &p.runs.back();
    const RowSum::Token& token = p.tokens[0];
    const float scale = token.scales[span], offset = token.offsets[span];
    for (int column = 0, i = 0; column < columns; column += kLanes) {
      ChunkScales scales[kStreams];
      if (kScaled) with_type<ReadColumns>(p.scales.type, p, span, column, scales);
      HM_UNROLL for (int stream = 0; stream < kStreams; ++stream, ++i) {
        const Floats total =
            add_span<kScaled>(span ? totals[i] : Floats{}, sums[i], scales[stream], scale, offset);
        if (is_last)
          add_exactly(token.sums + stream * length + column, total);
        else
          totals[i] = total, sums[i] = Ints{};
      }
    }
    ++span;
  }
}

// Several tokens: a vector of every row is unpacked, and then multiplied for all of them.
struct OpenColumns {
  Words levels[kStreams][kMaxDownRows / 4 + 1];  // one more, or the streams would share cache sets
  ChunkScales scales[kMaxSpans][kStreams];
  int span_ends[kMaxSpans], spans;
  int column;
};

// The next line of every row. After their last, it goes on to what comes next.
struct ColumnPrefetcher {
  const uint8_t *const *first, *const *row, *const *end;
  int at;
  Prefetcher after;

  HM_INLINE void line() {
    if (at >= after.row_bytes) return after.line();
    __builtin_prefetch(*row + at, 0, 2);
    if (++row == end) row = first, at += kLine;
  }
};

template <class Code>
struct OpenRun {
  static void run(const RowSum& p, const RowSum::Run& run, OpenColumns& open,
                  Paced<ColumnPrefetcher>& paced) {
    const RowReading reading = run.reading;
    const Code code(reading);
    const int row_bytes = p.groups * kGroupBytes, at = open.column * 4;
    Paced<ColumnPrefetcher> soon = paced;
    for (int first = run.first; first < run.end; first += 4) {
      ptrdiff_t starts[4];
      HM_UNROLL for (int i = 0; i < 4; ++i) starts[i] = p.rows[first + i] * row_bytes;
      const Quad<Code> quad(code, reading, starts, at, at + kVectorBytes > row_bytes);
      HM_UNROLL for (int window = 0; window < 2; ++window) {
        Words levels[8];
        quad.open(window, levels);
        HM_UNROLL for (int i = 0; i < 8; ++i) open.levels[quad.stream(window, i)][first / 4] =
            levels[i];
        soon.step();
      }
    }
    paced = soon;
  }
};

// Quads of rows between two steps of the prefetcher, and in one narrow sum.
constexpr int kQuadsAStep = 4;

template <int kQuads, int kTokens>
HM_INLINE void add_quads(const OpenColumns& open, const RowSum::Token* tokens, size_t stream,
                         size_t first, Ints (&sums)[kTokens][kSumVectors]) {
  Ints narrow[kTokens][kSumVectors] = {};
  auto& own = kHasNarrowSums ? narrow : sums;
  HM_UNROLL for (size_t i = 0; i < kQuads; ++i) {
    HM_UNROLL for (int t = 0; t < kTokens; ++t) {
      const Words x = Words{} + load<uint32_t>(tokens[t].codes + 4 * (first + i));
      HM_UNROLL for (int v = 0; v < kSumVectors; ++v) own[t][v] =
          dot(own[t][v], open.levels[stream + v][first + i], x);
    }
  }
  HM_UNROLL for (int t = 0; t < kTokens * kHasNarrowSums; ++t) {
    HM_UNROLL for (int v = 0; v < kSumVectors; ++v) sums[t][v] += widen(narrow[t][v]);
  }
}

template <int kTokens, bool kScaled>
__attribute__((noinline)) void add_open_rows(const OpenColumns& open, const RowSum& p, size_t first,
                                             int stream, Paced<ColumnPrefetcher>& paced) {
  const int length = stream_length(p.groups), place = stream * length + open.column;
  Paced<ColumnPrefetcher> soon = paced;
  for (; first + kTokens <= p.tokens.size(); first += kTokens) {
    const RowSum::Token* tokens = &p.tokens[first];
    HM_UNROLL for (int i = 0; i < kTokens * kSumVectors; ++i) {
      const double* sums = tokens[i / kSumVectors].sums + place + i % kSumVectors * length;
      HM_UNROLL for (int at = 0; at < kLanes; at += kLine / 8) __builtin_prefetch(sums + at, 1);
    }
    Floats totals[kTokens][kSumVectors] = {};
    for (int span = 0, quad = 0; span < (kScaled ? open.spans : 1); ++span) {
      Ints sums[kTokens][kSumVectors] = {};
      const int end = open.span_ends[span];
      if (kHasNarrowSums && (kScaled || p.is_in_order))
        _Pragma("GCC unroll 1") for (; quad + kQuadsAStep <= end; quad += kQuadsAStep) soon.step(),
            add_quads<kQuadsAStep>(open, tokens, stream, quad, sums);
      _Pragma("GCC unroll 1") for (; quad < end; ++quad) {
        if (quad % kQuadsAStep == 0) soon.step();
        add_quads<1>(open, tokens, stream, quad, sums);
      }
      HM_UNROLL for (int t = 0; t < kTokens; ++t) {
        HM_UNROLL for (int v = 0; v < kSumVectors; ++v) totals[t][v] =
            add_span<kScaled>(totals[t][v], sums[t][v], open.scales[span][stream + v],
                              tokens[t].scales[span], tokens[t].offsets[span]);
      }
    }
    HM_UNROLL for (int t = 0; t < kTokens; ++t) {
      HM_UNROLL for (int v = 0; v < kSumVectors; ++v)
          add_exactly(tokens[t].sums + place + v * length, totals[t][v]);
    }
  }
  paced = soon;
  if constexpr (kTokens > 1)
    if (first < p.tokens.size()) add_open_rows<kTokens - 1, kScaled>(open, p, first, stream, paced);
}

template <bool kScaled>
HM_INLINE void add_shared(const RowSum& p) {
  const int row_bytes = p.groups * kGroupBytes, quads = p.runs.back().end / 4;
  const uint8_t* starts[kMaxDownRows];
  OpenColumns open;
  int count = open.spans = 0;
  for (const RowSum::Run& run : p.runs) {
    for (int d = 0; d < run.reading.depth; ++d)
      for (int i = run.first; i < run.end; ++i)
        __builtin_prefetch(starts[count++] = run.reading.planes[d] + p.rows[i] * row_bytes, 0, 2);
    if (run.ends_span) open.span_ends[open.spans++] = run.end / 4;
  }
  const int blocks = (p.tokens.size() + kSumTokens - 1) / kSumTokens * (kStreams / kSumVectors);
  const int steps = 2 * quads + blocks * ((quads + kQuadsAStep - 1) / kQuadsAStep);
  Paced<ColumnPrefetcher> soon{{starts, starts, starts + count, kLine, *p.soon}};
  for (open.column = 0; open.column * 4 < row_bytes; open.column += kLanes) {
    if (open.column * 4 % kLine == 0) soon.allow(count, 1 + steps * kLine / kVectorBytes);
    for (const RowSum::Run& run : p.runs)
      with_code<OpenRun>(kScaled, run.reading.depth, p, run, open, soon);
    for (int span = 0; kScaled && span < open.spans; ++span)
      with_type<ReadColumns>(p.scales.type, p, span, open.column, open.scales[span]);
    for (int stream = 0; stream < kStreams; stream += kSumVectors)
      add_open_rows<kSumTokens, kScaled>(open, p, 0, stream, soon);
  }
  *p.soon = soon.lines.after;
}

void add_rows(const RowSum& p) {
  if (p.tokens.size() == 1) return p.scales.scales ? add_lone<true>(p) : add_lone<false>(p);
  return p.scales.scales ? add_shared<true>(p) : add_shared<false>(p);
}
