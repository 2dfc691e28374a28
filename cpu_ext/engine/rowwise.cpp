// Ops that pass over each row once or twice. Memory bounds them, so plain loops do.
#include <cmath>

#include "engine/half.h"
#include "engine/steps.h"

namespace hm::engine {
namespace {

template <class Body>
void for_each_row(Context& context, const Rows& shape, int tokens, const Body& body) {
  context.split(tokens * shape.parts, shape.width / 2, [&](int first, int last) {
    for (int row = first; row < last; ++row) body(row);
  });
}

bool all_below(const int64_t* indices, int count, int64_t limit) {
  return std::all_of(indices, indices + count, [&](int64_t i) { return 0 <= i && i < limit; });
}

float mean_square(const float* x, int width) {
  constexpr int kSums = 16;
  float sums[kSums] = {}, total = 0;
  int at = 0;
  for (; at + kSums <= width; at += kSums)
    for (int i = 0; i < kSums; ++i) sums[i] += x[at + i] * x[at + i];
  for (; at < width; ++at) total += x[at] * x[at];
  for (float sum : sums) total += sum;
  return total / width;
}

template <int kStep>
void rotate_pairs(const float* __restrict x, float* __restrict out, const float* cos, int pairs) {
  const float* sin = cos + pairs;
  const int apart = kStep == 2 ? 1 : pairs;
  for (int i = 0; i < pairs; ++i) {
    const float first = x[i * kStep], second = x[i * kStep + apart];
    out[i * kStep] = first * cos[i] - second * sin[i];
    out[i * kStep + apart] = second * cos[i] + first * sin[i];
  }
}

}  // namespace

bool run(Context& context, const Elementwise& op, int tokens) {
  for_each_row(context, op.out, tokens, [&](int row) {
    const int width = op.out.width;
    const float factor = op.factor, constant = op.constant;
    float* out = op.out[row];
    const auto unary = [&](auto function) {
      std::transform(op.a[row], op.a[row] + width, out, function);
    };
    const auto binary = [&](auto function) {
      if (op.b.width == 1)
        unary([&, b = *op.b[row]](float a) { return function(a, b); });
      else
        std::transform(op.a[row], op.a[row] + width, op.b[row], out, function);
    };
    switch (op.arithmetic) {
      case Arithmetic::kFill:
        return std::fill(out, out + width, constant);
      case Arithmetic::kAffine:
        return unary([=](float a) { return a * factor + constant; });
      case Arithmetic::kAdd:
        return binary([=](float a, float b) { return a + b * factor; });
      case Arithmetic::kMultiply:
        return binary([](float a, float b) { return a * b; });
      case Arithmetic::kSigmoid:
        return unary([](float a) { return 1 / (1 + std::exp(-a)); });
      case Arithmetic::kSilu:
        return unary([](float a) { return a / (1 + std::exp(-a)); });
    }
  });
  return true;
}

bool run(Context& context, const Embedding& op, int tokens) {
  if (!all_below(op.ids, tokens * op.out.parts, op.vocabulary)) return false;
  for_each_row(context, op.out, tokens, [&](int row) {
    read_stored(op.storage, op.table, op.ids[row] * op.out.width, op.out.width, op.out[row]);
  });
  return true;
}

bool run(Context& context, const RmsNorm& op, int tokens) {
  for_each_row(context, op.out, tokens, [&](int row) {
    const int width = op.out.width;
    const float *x = op.x[row], *weight = op.weight;
    float* out = op.out[row];
    const float factor = 1 / std::sqrt(mean_square(x, width) + op.epsilon);
    for (int i = 0; i < width; ++i) out[i] = weight ? x[i] * factor * weight[i] : x[i] * factor;
  });
  return true;
}

bool run(Context& context, const Rotary& op, int tokens) {
  if (!all_below(op.positions, tokens, op.table_rows)) return false;
  for_each_row(context, op.out, tokens, [&](int row) {
    const float* x = op.x[row];
    const float* cos = op.table + op.positions[row / op.out.parts] * 2 * op.pairs;
    float* out = op.out[row];
    (op.interleaved ? rotate_pairs<2> : rotate_pairs<1>)(x, out, cos, op.pairs);
    std::copy(x + 2 * op.pairs, x + op.out.width, out + 2 * op.pairs);
  });
  return true;
}

}  // namespace hm::engine
