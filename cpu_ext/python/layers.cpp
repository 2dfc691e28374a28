// A layer's weights, the kernels that read them, and its routing when there is no GPU.
#include "device_pass.h"
#include "moe_layer.h"
#include "python/names.h"

void hm::python::bind_layers(nb::module_& module) {
  HM_CONSTANTS(module, kFastDiscount, kGroup, kTileRows, kChunk, kLargestScaleByte, kSuperblock,
               kMxfp4Levels, kMxfp4Unit, kMxfp4BaseLevels, kMxfp4BaseUnit, kPlaneBits, kMaxDepth,
               kTrellisLevels, kTrellisSpread, kTrellisErrors, kFourBitSpread, kFourBitErrors,
               kGlobalScaleBytes);
  HM_ENUM(module, Projection, kGateUp, kDown);
  HM_ENUM(module, FormatKind, kNested, kInt4, kMxfp4, kGgml, kTrellis, kInt4Rows, kMxfp4Rows,
          kNvfp4Rows);
  HM_ENUM(module, ScaleType, kByte, kE8M0, kFloat16, kBfloat16, kFloat32);
  HM_ENUM(module, Activation, kSilu, kGelu, kGeluTanh, kRelu2, kStep, kSitu);
  HM_ENUM(module, Work, kSkip, kBase, kFull, kFinish);
  HM_ENUM(module, TokenFlag, kFirst, kDecode, kPadding, kFast);

  HM_DTYPE(module, ExpertPlanes, planes, bits);
  HM_STRUCT(module, Format, kind, span, scale_type, zero_points);
  HM_STRUCT(module, ActivationSpec, activation, gated, limit, alpha, beta, gate_on_input);
  HM_STRUCT(module, Layer, experts, input_scale, expert_count, blocks, places, activation_spec,
            format, biases, codebook, output_scale, base_gain, energy);
  HM_STRUCT(module, Round, x, experts, gates, blocks, prices, work, partial, y);
  HM_STRUCT(module, PassShape, max_num_tokens, top_k, groups, max_blocks, shard, shards);

  nb::class_<Kernels>(module, "Kernels");
  module.def("instruction_sets", [] {
    nb::dict usable;
    for (auto find : kFastestFirst)
      if (const Kernels* kernels = find())
        usable[kernels->name] = nb::cast(kernels, nb::rv_policy::reference);
    return usable;
  });

  nb::class_<DevicePass>(module, "DevicePass")
      .def(nb::init<const Kernels&, const PassShape&>())
      .def("run", unlocked(&DevicePass::run))
      .def("take_unread_bytes", &DevicePass::take_unread_bytes)
      .def("write_partials", unlocked(&DevicePass::write_partials));

  HM_STRUCT(module, Router, bias, experts, groups, top_groups, scale, sigmoid, renormalise);
  HM_STRUCT(module, Rule, width_thresholds, precision_weights, width_weights, tiers, width_count,
            count, prefill_threshold, decode_threshold, price, token_averaged);
  HM_STRUCT(module, CpuMoELayer, channel, counts, router, rule, index, hidden, blocks)
      .def("forward", unlocked(&CpuMoELayer::forward), "x"_a, "logits"_a, "flags"_a, "y"_a,
           "tokens"_a)
      .def("routed", unlocked(&CpuMoELayer::routed), "x"_a, "experts"_a, "gates"_a, "flags"_a,
           "y"_a, "tokens"_a);
}
