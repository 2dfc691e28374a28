#include "rows/block.h"

#include <cstring>
#include <numeric>

#include "rows/math.h"
#include "rows/selection.h"

namespace hm {
namespace {

// Rows are asked for this far ahead of the tile that is being read.
constexpr int kBytesAhead = 4096;

constexpr auto kInOrder = [] {
  std::array<uint8_t, kGroup> rows;
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}();

// The trellis's levels as the kernels take them: from 0 up. The base's are all multiples of
// kBaseStep, and a product of it alone takes them over that, so that narrow sums hold more.
constexpr int kBaseStep = 3;
constexpr int middle_of(int plane) { return -std::ranges::min(kTrellisLevels[plane]); }
constexpr Levels from_zero(int plane, int step = 1) {
  Levels levels = kTrellisLevels[plane];
  for (int8_t& level : levels) level = (level + middle_of(plane)) / step;
  return levels;
}
constexpr Levels kPlaneLevels[] = {from_zero(0), from_zero(1), from_zero(2)};
constexpr Levels kBaseSteps = from_zero(0, kBaseStep);
// A narrow sum holds a run of all planes together, or two runs of one.
constexpr int top(int plane) { return std::ranges::max(kPlaneLevels[plane]); }
static_assert(kLargestRun * (top(0) + top(1) + top(2)) <= INT16_MAX);
static_assert(2 * kLargestRun * std::max({top(0) / kBaseStep, top(1), top(2)}) <= INT16_MAX);

// A 4-bit base is looked up by its digit alone, whatever the next is.
constexpr Levels by_digit(const RowLevels& code) {
  Levels levels;
  for (int i = 0; i < 16; ++i) levels[i] = code.base[i % 4];
  return levels;
}
constexpr Levels kInt4Base = by_digit(kInt4RowLevels), kMxfp4Base = by_digit(kMxfp4RowLevels);

}  // namespace

BlockRunner::BlockRunner(const Kernels& kernels, int groups)
    : kernels_(kernels),
      groups_(groups),
      row_bytes_(groups * kGroupBytes),
      scratch_(std::make_unique_for_overwrite<Line[]>(2 * stream_length(groups))) {}

BlockRunner::Matrix BlockRunner::locate(const BlockJob& job, int matrix) const {
  const Layer& layer = *layer_;
  const ExpertPlanes& whole = layer.experts[job.expert];
  const auto& [base, residual, scales] =
      layer.places ? layer.places[job.expert * layer.blocks + job.block].planes : whole.planes;
  const bool is_down = matrix == kDownMatrix;
  // The matrices of each projection that lie before this one.
  const ptrdiff_t downs = layer.places ? 0 : job.block;
  const ptrdiff_t inputs = downs * input_matrices_ + (is_down ? input_matrices_ : matrix);
  const auto later = [&](int projection) {
    return whole.bits[projection][0] + whole.bits[projection][1];
  };
  const uint8_t* second = residual + (inputs * later(kGateUp) + downs * later(kDown)) * row_bytes_;
  const auto [seconds, thirds] = whole.bits[is_down];
  // Of one matrix. Gate and up have their scales together, and then zero points or global scales.
  const int count = is_scaled_ ? kGroup * groups_ * layer.format.spans() : kGroup;
  const int size = layer.format.scale_size(), own = is_down ? 0 : matrix;
  const int global = layer.format.kind == FormatKind::kNvfp4Rows ? kGlobalScaleBytes : 0;
  const uint8_t* first =
      scales + (inputs + downs - own) * (count * (size + layer.format.zero_points) + global);
  const uint8_t* after = first + (is_down ? 1 : input_matrices_) * count * size;
  Matrix found{
      {base + (inputs + downs) * kGroup * row_bytes_, second, second + seconds * row_bytes_},
      first + own * count * size,
      layer.format.zero_points ? after + own * count : nullptr,
      global ? after + own * global : nullptr,
      {kGroup}};
  if (job.work != Work::kBase) found.covered[1] = seconds, found.covered[2] = thirds;
  return found;
}

// What the planes from `first` to `end` add. A 4-bit code's do not add up, so it starts afresh.
RowReading BlockRunner::reading(const Matrix& matrix, int first, int end) const {
  if (is_scaled_) {
    const bool is_int4 = layer_->format.kind == FormatKind::kInt4Rows;
    const RowLevels& code = is_int4 ? kInt4RowLevels : kMxfp4RowLevels;
    const Levels* base = is_int4 ? &kInt4Base : &kMxfp4Base;
    return {{matrix.planes[0], matrix.planes[1]}, end == 1 ? base : &code.whole, end, code.middle};
  }
  RowReading reading{{}, kPlaneLevels + first, end - first, 0};
  for (int plane = first; plane < end; ++plane)
    reading.planes[plane - first] = matrix.planes[plane], reading.middle += middle_of(plane);
  return reading;
}

// What a job reads of gate or up whatever its tokens: a pick for the rows of each depth.
int BlockRunner::first_picks(const BlockJob& job, const Matrix& matrix, int number,
                             Pick* picks) const {
  const int first = job.work == Work::kFinish;
  int count = 0;
  for (int depth = job.is_priced ? 1 : kMaxDepth, row = 0; depth > first; --depth)
    if (const int end = matrix.covered[depth - 1]; row < end) {
      picks[count++] = {number, first, reading(matrix, first, depth), &kInOrder[row], end - row};
      row = end;
    }
  return count;
}

RowScales BlockRunner::scales_of(int matrix) const {
  const Format& format = layer_->format;
  return {is_scaled_ ? matrices_[matrix].scales : nullptr, matrices_[matrix].zeros,
          format.scale_type, format.spans()};
}

HM_CLONED void BlockRunner::read_block_scales() {
  const int inputs = input_matrices_ * kGroup;
  if (!is_scaled_) {
    for (int m : {0, input_matrices_ - 1, kDownMatrix}) {
      uint16_t halves[kGroup];
      std::memcpy(halves, matrices_[m].scales, sizeof halves);
      for (int i = 0; i < kGroup; ++i) {
        const float scale = row_scales_[m * kGroup + i] = std::bit_cast<float>(halves[i] << 16);
        spreads_[m * kGroup + i] = scale * kTrellisSpread * (scale * kTrellisSpread);
      }
    }
  } else if (job_.is_priced) {
    float spans[kMaxSpans];
    kernels_.square_scales(scales_of(0), inputs, groups_ * kGroup / span_, spreads_);
    kernels_.square_scales(scales_of(kDownMatrix), kGroup / span_, groups_ * kGroup, spans);
    for (int first = 0; first < kGroup; first += span_)
      std::fill_n(spreads_ + 2 * kGroup + first, span_, spans[first / span_]);
  }
  // Read last, since they lie behind the other scales.
  for (int m : {0, input_matrices_ - 1, kDownMatrix}) {
    float ratio[2] = {1, 1};
    if (matrices_[m].global_scale) std::memcpy(ratio, matrices_[m].global_scale, sizeof ratio);
    global_scales_[m] = ratio[0] / ratio[1];
  }
  for (int m = 0; is_scaled_ && job_.is_priced && m < 3; ++m) {
    const float unit = kFourBitSpread * global_scales_[m];
    for (int i = 0; i < kGroup; ++i) spreads_[m * kGroup + i] *= unit * unit;
  }
  std::fill(spreads_ + inputs, spreads_ + 2 * kGroup, 0.f);
}

void BlockRunner::begin_list() { soon_ = {listed_, listed_, row_bytes_}; }

HM_CLONED void BlockRunner::list(const RowReading& reading, const uint8_t* rows, int count) {
  const uint8_t** __restrict end = listed_ + (soon_.end - listed_);
  const int row_bytes = row_bytes_, depth = reading.depth;
  if (const uint8_t* plane = reading.planes[0]; depth == 1)
    for (int i = 0; i < count; ++i) end[i] = plane + rows[i] * row_bytes;
  else
    for (int i = 0; i < count; ++i)
      for (int d = 0; d < depth; ++d) end[i * depth + d] = reading.planes[d] + rows[i] * row_bytes;
  soon_.end += count * depth;
}

void BlockRunner::list_next() {
  if (!next_) return;
  const Matrix first = locate(*next_, 0);
  Pick picks[kMaxDepth];
  if (first_picks(*next_, first, 0, picks))
    list(picks[0].reading, picks[0].rows, std::min(picks[0].count, 2 * kRowTile));
  for (int at = 0; at < (is_scaled_ ? kScaleBytesAhead : 2 * 3 * kGroup); at += kLine)
    __builtin_prefetch(first.scales + at, 0, 2);
}

void BlockRunner::lead(int rows) {
  for (int left = rows + kBytesAhead / row_bytes_; left > 0 && soon_.row != soon_.end;
       --left, ++soon_.row)
    for (int at = 0; at < row_bytes_; at += kLine) __builtin_prefetch(*soon_.row + at, 0, 2);
}

// Into `products_`, by place in the pick. A trellis's still lack their rows' scales.
HM_CLONED void BlockRunner::multiply(const Pick& pick) {
  RowReading reading = pick.reading;
  const int step = reading.levels == kPlaneLevels && reading.depth == 1 ? kBaseStep : 1;
  if (step > 1) reading.levels = &kBaseSteps;
  const InputGroups* x[kMaxRowTokens];
  for (size_t t = 0; t < pairs_.size(); ++t) x[t] = pairs_[t].x->groups;
  kernels_.multiply_rows({reading, pick.rows, pick.count, groups_, int(pairs_.size()), x, products_,
                          scales_of(pick.matrix), &soon_, scratch_.get()});
  for (size_t t = 0; !is_scaled_ && t < pairs_.size(); ++t) {
    const float offset = reading.middle / step * pairs_[t].x->code_sum;
    const float scale = pairs_[t].x->step * step;
    for (int i = 0; i < (pick.count + kRowTile - 1) / kRowTile * kRowTile; ++i)
      products_[t][i] = (products_[t][i] - offset) * scale;
  }
}

HM_CLONED void BlockRunner::start_inputs() {
  Pick picks[2 * kMaxDepth];
  int count = 0;
  for (int m = 0; m < input_matrices_; ++m)
    count += first_picks(job_, matrices_[m], m, picks + count);
  begin_list();
  for (const Pick& pick : std::span(picks, count)) list(pick.reading, pick.rows, pick.count);
  if (count) lead(tile_rows() * picks[0].reading.depth);
  const Choice stored[] = {matrices_[0].stored(), matrices_[1].stored(), matrices_[2].stored()};
  for (size_t t = 0; t < pairs_.size(); ++t) {
    std::ranges::fill(inputs_[t], 0.f);
    for (int i = 0; pairs_[t].partial && i < input_matrices_ * kGroup; ++i)
      inputs_[t][i] = pairs_[t].partial[i] / layer_->base_gain;
    for (int m = 0; m < 3; ++m) chosen_[t][m] = stored[m];
  }
  for (const Pick& pick : std::span(picks, count)) {
    multiply(pick);
    const int first = pick.matrix * kGroup + pick.rows[0];
    const float global = global_scales_[pick.matrix];
    for (size_t t = 0; t < pairs_.size(); ++t)
      if (float* __restrict inputs = inputs_[t] + first; is_scaled_)
        for (int i = 0; i < pick.count; ++i) inputs[i] = products_[t][i] * global;
      else
        for (int i = 0; i < pick.count; ++i) inputs[i] += products_[t][i] * row_scales_[first + i];
  }
}

// To the rows that have read only their base. Refining one takes it off again.
HM_CLONED void BlockRunner::apply_gain() {
  const int first = job_.is_priced ? 0 : matrices_[0].covered[1];
  const float gain = layer_->base_gain;
  for (size_t t = 0; t < pairs_.size(); ++t)
    for (int m = 0; m < input_matrices_; ++m)
      for (int i = first; i < kGroup; ++i) inputs_[t][m * kGroup + i] *= gain;
}

HM_CLONED void BlockRunner::choose_inputs() {
  const ActivationSpec spec = layer_->activation_spec;
  for (size_t t = 0; t < pairs_.size(); ++t) {
    const BlockPair& pair = pairs_[t];
    alignas(64) float base[2 * kGroup];
    std::ranges::copy(inputs_[t], base);
    complete_inputs(spec, pair.gate, biases_, base);
    const float square = pair.x->square * (spec.gate_on_input ? pair.gate * pair.gate : 1);
    bars_[t] = Selection(errors_, spreads_)
                   .choose_inputs(kernels_, *layer_, base, square, pair.price, chosen_[t]);
  }
}

// A row that any token wants is multiplied for all of them, and the others discard the result.
HM_CLONED void BlockRunner::refine_inputs() {
  uint8_t rows[4][kGroup];
  Pick picks[4];
  int count = 0;
  begin_list();
  for (int plane = 1; plane < kMaxDepth; ++plane)
    for (int m = 0; m < input_matrices_; ++m) {
      RowSet wanted{};
      for (size_t t = 0; t < pairs_.size(); ++t) wanted = wanted | chosen_[t][m][plane];
      const int size = wanted.list(rows[count], kRowTile);
      if (!size) continue;
      picks[count] = {m, plane, reading(matrices_[m], plane, plane + 1), rows[count], size};
      list(picks[count].reading, rows[count], (size + 3) & -4);
      if (!count++) lead(tile_rows() * picks[0].reading.depth);
    }
  for (const Pick& pick : std::span(picks, count)) {
    multiply(pick);
    const float* scales = row_scales_ + pick.matrix * kGroup;
    const float kept = pick.plane == 1 ? 1 / layer_->base_gain : 1;
    const float global = global_scales_[pick.matrix];
    for (size_t t = 0; t < pairs_.size(); ++t) {
      float* __restrict inputs = inputs_[t] + pick.matrix * kGroup;
      const RowSet own = chosen_[t][pick.matrix][pick.plane];
      const float* products = products_[t];
      for (int i = 0; i < pick.count; ++i) {
        const int row = pick.rows[i];
        // Chosen by index, since a branch would be a coin toss.
        const float values[] = {inputs[row], is_scaled_
                                                 ? products[i] * global
                                                 : inputs[row] * kept + products[i] * scales[row]};
        inputs[row] = values[own.has(row)];
      }
    }
  }
}

// Leaves each token's codes and their scales.
HM_CLONED void BlockRunner::make_neurons() {
  const ActivationSpec spec = layer_->activation_spec;
  for (size_t t = 0; t < pairs_.size(); ++t) {
    float* __restrict values = inputs_[t];
    activate_block(kernels_, spec, pairs_[t].gate, biases_, values);
    for (int i = 0; i < kGroup; ++i) values[i] *= values[kGroup + i];
    if (job_.is_priced)
      Selection(errors_, spreads_).choose_down(values, bars_[t], chosen_[t][kDownMatrix]);
    if (!is_scaled_)
      for (int i = 0; i < kGroup; ++i) values[i] *= row_scales_[2 * kGroup + i];
    const bool is_bounded = kernels_.least_range && !is_scaled_ && !job_.is_priced;
    const float least = is_bounded ? kernels_.least_range(values, kGroup, true) : 0;
    for (int first = 0; first < kGroup; first += span_)
      down_tokens_[t].scales[first / span_] =
          round_to_bytes(values + first, span_, least, codes_[t] + first) *
          (spec.gate_on_input ? 1 : pairs_[t].gate) *
          (is_scaled_ ? 0.5f * global_scales_[kDownMatrix] : 1);
  }
}

HM_CLONED void BlockRunner::add_down(int first, int count) {
  const Matrix& down = matrices_[kDownMatrix];
  const bool has_middles = layer_->format.zero_points;
  // A run has the rows of one depth, or if it reads one plane that adds, the deeper rows too.
  const bool adds = job_.is_priced && !is_scaled_;
  const auto in_run = [&](int token, int plane) {
    const Choice& chosen = chosen_[token][kDownMatrix];
    return adds || plane + 1 == kMaxDepth ? chosen[plane] : chosen[plane] - chosen[plane + 1];
  };
  uint8_t rows[kMaxDownRows];
  RowSum::Run runs[kMaxRuns];
  int run_count = 0, end = 0;
  begin_list();
  for (int start = 0; start < kGroup; start += span_)
    for (int plane = down.covered[2] ? 2 : down.covered[1] ? 1 : 0; plane >= 0; --plane) {
      RowSet wanted{};
      for (int t = first; t < first + count; ++t) wanted = wanted | in_run(t, plane);
      const int at = end, size = (wanted & (RowSet::below(start + span_) - RowSet::below(start)))
                                     .list(rows + at, 4);
      end += (size + 3) & -4;
      runs[run_count++] = {reading(down, adds ? plane : 0, plane + 1), at, end, plane == 0};
      if (count == 1) list(runs[run_count - 1].reading, rows + at, end - at);
    }
  if (size_t(first + count) == pairs_.size()) list_next();
  if (count == 1) lead(8);

  for (int t = first; t < first + count; ++t) {
    RowSum::Token& token = down_tokens_[t];
    token.sums = pairs_[t].sums;
    std::ranges::fill(token.offsets, 0.f);
    float* offset = token.offsets;
    for (const RowSum::Run& run : std::span(runs, run_count)) {
      const int plane = adds ? run.reading.levels - kPlaneLevels : run.reading.depth - 1;
      const int8_t* __restrict codes = codes_[t];
      if (RowSet left = in_run(t, plane); !job_.is_priced)
        std::copy(codes + run.first, codes + run.end, token.codes + run.first);
      else
        for (int i = run.first, last = -1; i < run.end; last = rows[i++])
          token.codes[i] = codes[rows[i]] & -(left.has(rows[i]) & (rows[i] != last));
      const int sum = std::accumulate(token.codes + run.first, token.codes + run.end, 0);
      *offset += sum * (has_middles ? 1 : run.reading.middle);
      offset += run.ends_span;
    }
  }
  kernels_.add_rows({{runs, size_t(run_count)},
                     rows,
                     {down_tokens_ + first, size_t(count)},
                     groups_,
                     scales_of(kDownMatrix),
                     &soon_,
                     scratch_.get(),
                     !job_.is_priced});
}

HM_CLONED int BlockRunner::count_unread_rows() const {
  int count = 0;
  for (size_t t = 0; t < pairs_.size(); ++t)
    for (int m = 0; m < 3; ++m)
      for (int plane = 0; plane < kMaxDepth; ++plane)
        count += matrices_[m].covered[plane] - chosen_[t][m][plane].size();
  return count;
}

void BlockRunner::open(const Layer& layer, const BlockJob& job, std::span<const BlockPair> pairs) {
  layer_ = &layer, job_ = job, pairs_ = pairs;
  is_scaled_ = layer.format.kind != FormatKind::kTrellis;
  input_matrices_ = layer.activation_spec.input_matrices();
  span_ = is_scaled_ ? layer.format.span : kGroup;
  errors_ = is_scaled_ ? kFourBitErrors.data() : kTrellisErrors.data();
  biases_ = LayerView(kernels_, layer, groups_).gate_up_biases(job.expert, job.block);
  for (int m = 0; m < 3; ++m) matrices_[m] = locate(job, m);
  read_block_scales();
}

int64_t BlockRunner::run(const Layer& layer, const BlockJob& job, std::span<const BlockPair> pairs,
                         const BlockJob* next) {
  open(layer, job, pairs), next_ = next;
  start_inputs(), apply_gain();
  if (job.is_priced) choose_inputs(), refine_inputs();
  make_neurons();
  const int together = pairs.size() < kSharedDownTokens ? 1 : pairs.size();
  for (size_t first = 0; first < pairs.size(); first += together) add_down(first, together);
  return int64_t{count_unread_rows()} * row_bytes_;
}

void BlockRunner::write_partial(const Layer& layer, const BlockJob& job, const BlockPair& pair,
                                float* out) {
  open(layer, job, {&pair, 1});
  start_inputs(), apply_gain();
  std::ranges::copy(inputs_[0], out);
}

}  // namespace hm
