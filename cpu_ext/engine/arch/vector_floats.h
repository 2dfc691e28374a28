// The floating-point kernels for any vector width. Included inside a target stretch, after
// vector_math.h and after the instruction set has defined:
//   kRowBlock                     the rows whose sums fit in registers
//   widen_shorts(address)         kLanes 16-bit numbers as words
//   widen_halves(address)         kLanes fp16 numbers as floats

constexpr int kPanelVectors = kPanel / kLanes;
// Keys that share one update of the running softmax.
constexpr int kSpan = 4 * kPanel;
constexpr float kMasked = -__builtin_inff();

template <Storage kStorage>
using Stored = std::conditional_t<kStorage == Storage::kFloat32, float, uint16_t>;

template <Storage kStorage>
HM_INLINE Floats load_stored(const Stored<kStorage>* address) {
  if constexpr (kStorage == Storage::kFloat32)
    return load<Floats>(address);
  else if constexpr (kStorage == Storage::kBfloat16)
    return Floats(widen_shorts(address) << 16);
  else
    return widen_halves(address);
}

template <class Value>
struct Strided {
  Value* data;
  ptrdiff_t stride;
  HM_INLINE Value* operator[](ptrdiff_t row) const { return data + row * stride; }
};

// out[rows][kPanel] += a[rows][depth] times b[depth][kPanel], for at most kRows rows. Memory is
// prefetched `ahead` values past b.
template <Storage kStorage, int kRows = kRowBlock>
HM_INLINE void accumulate_block(Strided<const float> a, Strided<const Stored<kStorage>> b,
                                Strided<float> out, int rows, int depth, ptrdiff_t ahead) {
  if constexpr (kRows > 1)
    if (rows < kRows) return accumulate_block<kStorage, kRows - 1>(a, b, out, rows, depth, ahead);
  Floats sums[kRows][kPanelVectors];
  HM_UNROLL for (int r = 0; r < kRows; ++r) {
    HM_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] =
        load<Floats>(out[r] + v * kLanes);
  }
  for (int k = 0; k < depth; ++k) {
    __builtin_prefetch(b[k] + ahead);
    Floats w[kPanelVectors];
    HM_UNROLL for (int v = 0; v < kPanelVectors; ++v) w[v] =
        load_stored<kStorage>(b[k] + v * kLanes);
    HM_UNROLL for (int r = 0; r < kRows; ++r) {
      HM_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] += w[v] * a[r][k];
    }
  }
  HM_UNROLL for (int r = 0; r < kRows; ++r) {
    HM_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(out[r] + v * kLanes, sums[r][v]);
  }
}

template <Storage kStorage>
HM_INLINE void accumulate(Strided<const float> a, Strided<const Stored<kStorage>> b,
                          Strided<float> out, int rows, int depth, ptrdiff_t ahead) {
  for (int r = 0; r < rows; r += kRowBlock)
    accumulate_block<kStorage>({a[r], a.stride}, b, {out[r], out.stride}, rows - r, depth, ahead);
}

template <Storage kStorage>
void multiply_stored(const void* panel, int depth, Strided<const float> x, int tokens, float* out) {
  const Strided<const Stored<kStorage>> weights{static_cast<const Stored<kStorage>*>(panel),
                                                kPanel};
  accumulate<kStorage>(x, weights, {out, kPanel}, tokens, depth, 64 * kPanel);
}

void multiply_panel(Storage storage, const void* panel, int depth, const float* x, int64_t x_stride,
                    int tokens, float* out) {
  __builtin_memset(out, 0, sizeof(float) * tokens * kPanel);
  const auto multiply = storage == Storage::kFloat32    ? multiply_stored<Storage::kFloat32>
                        : storage == Storage::kBfloat16 ? multiply_stored<Storage::kBfloat16>
                                                        : multiply_stored<Storage::kFloat16>;
  multiply(panel, depth, {x, x_stride}, tokens, out);
}

// One query's softmax so far.
struct Softmax {
  float largest, total;

  // Turns a span's scores into weights, of which only [from, to) count. Returns the factor for
  // what earlier spans have summed.
  HM_INLINE float absorb(float* scores, int from, int to, float soft_cap) {
    Ints lane;
    HM_UNROLL for (int i = 0; i < kLanes; ++i) lane[i] = i;
    Floats values[kSpan / kLanes], peaks = Floats{} + largest;
    HM_UNROLL for (int i = 0; i < kSpan / kLanes; ++i) {
      Floats v = load<Floats>(scores + i * kLanes);
      if (soft_cap) v = soft_cap - 2 * soft_cap / (exponential(v * (2 / soft_cap)) + 1.f);
      const Ints key = lane + i * kLanes;
      values[i] = v = (key >= from) & (key < to) ? v : Floats{} + kMasked;
      peaks = v > peaks ? v : peaks;
    }
    float peak = peaks[0];
    HM_UNROLL for (int i = 1; i < kLanes; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
    Floats sums{};
    HM_UNROLL for (int i = 0; i < kSpan / kLanes; ++i) {
      const Floats weights = weight(values[i] - peak);
      store(scores + i * kLanes, weights);
      sums += weights;
    }
    const float factor = peak == largest ? 1.f : weight(Floats{} + (largest - peak))[0];
    largest = peak;
    total = total * factor + sum_of_lanes(sums);
    return factor;
  }

  // Exactly zero well before subnormals, which are slow.
  HM_INLINE static Floats weight(Floats v) { return v < -50.f ? Floats{} : exponential(v); }
};

void attend(const Attention& a, const QueryTile& tile) {
  const int width = a.query.width, group = a.query.parts / a.cache_heads, rows = tile.rows;
  const int first_token = a.query_starts[tile.request];
  const int past = a.lengths[tile.request] - (a.query_starts[tile.request + 1] - first_token);
  const auto token = [&](int r) { return (tile.first_row + r) / group; };
  const auto head = [&](int r) { return tile.cache_head * group + (tile.first_row + r) % group; };

  alignas(64) float queries[kQueryRows * kWidestHead], sums[kQueryRows * kWidestHead];
  alignas(64) float scores[kQueryRows * kSpan];
  Softmax softmax[kQueryRows];
  int begins[kQueryRows] = {}, ends[kQueryRows] = {};
  for (int r = 0; r < rows; ++r) {
    const float* query = a.query.at(first_token + token(r), head(r));
    for (int i = 0; i < width; ++i) queries[r * width + i] = query[i] * a.scale;
    softmax[r] = a.sinks ? Softmax{a.sinks[head(r)], 1} : Softmax{-1e30f, 0};
    ends[r] = past + token(r) + 1;
    begins[r] = a.window && ends[r] > a.window ? ends[r] - a.window : 0;
  }
  __builtin_memset(sums, 0, sizeof(float) * rows * width);

  // Blocks outside [begin, end) may belong to another request by now.
  const int begin = begins[0], end = ends[rows - 1];
  const int32_t* table = a.block_table + tile.request * a.table_stride;
  const auto keys_at = [&](int position) -> const uint16_t* {
    return a.cache + table[position / a.block_size] * a.block_stride +
           tile.cache_head * a.head_stride + position % a.block_size * width;
  };
  const ptrdiff_t to_values = a.block_size * width;
  // Spans start at fixed positions, so that a token's result does not depend on its batch.
  for (int span = begin / kSpan * kSpan; span < end; span += kSpan) {
    const int first = std::max(span, begin / kPanel * kPanel), last = std::min(span + kSpan, end);
    __builtin_memset(scores, 0, sizeof(float) * rows * kSpan);
    for (int at = first; at < last; at += kPanel)
      accumulate<Storage::kFloat16>({queries, width}, {keys_at(at), kPanel},
                                    {scores + at - span, kSpan}, rows, width, to_values);
    for (int r = 0; r < rows; ++r) {
      const float factor =
          softmax[r].absorb(scores + r * kSpan, begins[r] - span, ends[r] - span, a.soft_cap);
      if (factor != 1)
        for (int i = 0; i < width; ++i) sums[r * width + i] *= factor;
    }
    for (int at = first; at < last; at += kPanel) {
      const uint16_t* values = keys_at(at) + to_values;
      const ptrdiff_t to_next_keys = at + kSpan < end ? keys_at(at + kSpan) - values : 0;
      for (int i = 0; i < width; i += kPanel)
        accumulate<Storage::kFloat16>({scores + at - span, kSpan}, {values + i, width},
                                      {sums + i, width}, rows, std::min(kPanel, last - at),
                                      to_next_keys);
    }
  }
  for (int r = 0; r < rows; ++r) {
    float* out = a.out.at(first_token + token(r), head(r));
    const float inverse = 1 / softmax[r].total;
    for (int i = 0; i < width; ++i) out[i] = sums[r * width + i] * inverse;
  }
}
