// The no-GPU engine's ops.
#include "engine/steps.h"
#include "python/names.h"

namespace hm::python {

using namespace engine;

template <class Op>
static void bind_op(nb::class_<Op> bound) {
  bound.attr("name") =
      nb::cast(python_name(nb::cast<std::string>(bound.attr("__name__")))).attr("lower")();
  bound.def("run",
            unlocked(+[](const Op& op, Context& on, int tokens) { return run(on, op, tokens); }));
  bound.def("append_to", [](const Op& op, Program& program) { program.append(op); });
}

void bind_engine(nb::module_ module) {
  constexpr int kByteTileSize = sizeof(ByteTile);
  HM_CONSTANTS(module, kPanel, kWidestHead, kByteTileSize);
  HM_ENUM(module, Storage, kFloat32, kBfloat16, kFloat16);
  HM_ENUM(module, Arithmetic, kFill, kAffine, kAdd, kMultiply, kSigmoid, kSilu);

  nb::class_<Context>(module, "Context")
      .def(nb::init<const Kernels&, Team&>(), nb::keep_alive<1, 3>())
      .def("round_weights", unlocked(round_weights), "weights"_a, "storage"_a, "outputs"_a,
           "inputs"_a, "signs"_a, "tiles"_a);
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("replay", unlocked(&Program::replay))
      .def_ro("nanoseconds", &Program::nanoseconds);

  HM_STRUCT(module, Rows, data, token_stride, part_stride, parts, width);
  bind_op(HM_STRUCT(module, Elementwise, out, a, b, arithmetic, factor, constant));
  bind_op(HM_STRUCT(module, Embedding, out, ids, table, vocabulary, storage));
  bind_op(HM_STRUCT(module, RmsNorm, out, x, weight, epsilon));
  bind_op(HM_STRUCT(module, Rotary, out, x, positions, table, table_rows, pairs, interleaved));
  bind_op(HM_STRUCT(module, ByteLinear, out, x, bias, signs, tiles));
  bind_op(HM_STRUCT(module, PanelLinear, out, x, bias, panels, storage));
  bind_op(HM_STRUCT(module, Attention, out, query, key, value, cache, block_stride, head_stride,
                    query_starts, lengths, block_table, table_stride, sinks, cache_heads,
                    block_size, window, scale, soft_cap));
  bind_op(HM_STRUCT(module, Experts, out, x, logits, layer, flags, status));
}

}  // namespace hm::python
