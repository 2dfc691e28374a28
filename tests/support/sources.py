"""Quantised checkpoints, encoded and decoded by other people's libraries."""

import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

_LINEAR = re.compile(r"layers\..*(_proj|_proj_with_mqa|\.w[123])\.weight$")


class Format(NamedTuple):
    # Both take nothing heavy until they are called.
    config: Callable[[], dict]
    # weight -> (its tensors by the last part of their names, the float32 that they stand for)
    encode: Callable


def _scheme(preset, changes):
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    return scheme


def _compress(layout, preset, changes, weight):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, (rows, columns) = _scheme(preset, changes), weight.shape
    args, weight = scheme.weights, weight.bfloat16()
    height, width = args.block_structure or (1, args.group_size or columns)
    height = rows if args.strategy == "tensor" else height
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    if args.strategy == "tensor":
        scale, zero = scale.flatten(), zero.flatten()
    compressor = BaseCompressor.get_value_from_registry(layout)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    fields = compressor.compress(state, scheme)
    # It decodes in the type of the scales.
    stored_scale = fields["weight_scale"]
    wide = {"weight_scale": stored_scale.float()} if stored_scale.is_floating_point() else {}
    return fields, compressor.decompress(fields | wide, scheme)["weight"].float()


def compressed_tensors(layout, preset, **changes):
    def config():
        return {
            "quant_method": "compressed-tensors",
            "format": layout,
            "config_groups": {"group_0": _scheme(preset, changes).model_dump(mode="json")},
            "ignore": ["lm_head", r"re:.*\.gate$", "re:.*router.*"],
            "quantization_status": "compressed",
        }

    return Format(config, partial(_compress, layout, preset, changes))


def _nvfp4(weight):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight = _scheme("NVFP4A16", {}), weight.bfloat16()
    args, groups = scheme.weights, weight.unflatten(1, (-1, 16))
    whole = generate_gparam(weight.min(), weight.max())
    scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), args, whole)
    state = {"weight": weight, "weight_scale": scale, "weight_global_scale": whole}
    fields = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized").compress(state, scheme)
    # As its `decompress` does, but for the last rounding to bfloat16.
    values = unpack_fp4_from_uint8(fields["weight_packed"], *weight.shape, torch.float32)
    meaning = dequantize(values, fields["weight_scale"].float(), args=args, global_scale=whole)
    return fields | {"input_global_scale": torch.ones(1)}, meaning


def _modelopt_nvfp4(weight):
    """ModelOpt's names for the same bytes, decoded by vLLM, which multiplies as ModelOpt does."""
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as emulation

    packed, scale, whole = map(
        _nvfp4(weight)[0].get, ("weight_packed", "weight_scale", "weight_global_scale")
    )
    fields = {"weight": packed, "weight_scale": scale, "weight_scale_2": 1 / whole[0]}
    meaning = emulation.dequantize_to_dtype(*fields.values(), torch.float32, swizzle=False)
    return fields | {"input_scale": torch.ones(())}, meaning


def _modelopt_fp8_blocks(weight):
    fields, meaning = FORMATS["fp8-block"].encode(weight)
    scale = fields["weight_scale_inv"][:, None, :, None]
    return {"weight": fields["weight"], "weight_scale": scale}, meaning


def modelopt(algorithm, encode):
    """With its settings as hf_quant_config.json has them."""
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "group_size": 16}
    settings["exclude_modules"] = ["lm_head", "*.gate"]
    return Format(lambda: {"producer": {"name": "modelopt"}, "quantization": settings}, encode)


def transformers_fp8(block, scale_fmt="float"):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}

    def encode(weight):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        owner = SimpleNamespace(quantization_config=SimpleNamespace(**config, scale_fmt=scale_fmt))
        values, scale = Fp8Quantize(owner).convert({"x.weight": weight}).values()
        meaning = Fp8Dequantize(owner)._dequantize_one(values, scale, torch.float32)
        if block:
            return {"weight": values, "weight_scale_inv": scale}, meaning
        one = torch.ones(())
        return {"weight": values, "weight_scale": scale.squeeze(), "input_scale": one}, meaning

    return Format(lambda: config, encode)


def _deepseek_fp4(weight):
    """DeepSeek-V4's names and types for the same bytes."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    packed = FORMATS["mxfp4"].encode(weight)[0]
    values = packed["weight_packed"].view(torch.int8)
    scale = packed["weight_scale"].view(torch.float8_e8m0fnu)
    meaning = Fp8Dequantize(None)._dequantize_one(values, scale, torch.float32)
    return {"weight": values, "scale": scale}, meaning


def round_to_integers(weight, bits, group, symmetric):
    """Codes [in, out], then fp16 scales and zero points [groups, out]. No zero point is 0."""
    groups = weight.float().T.unflatten(0, (-1, group))
    low, high = groups.amin(1).clamp(max=0), groups.amax(1).clamp(min=0)
    if symmetric:
        low, high = -(reach := torch.maximum(-low, high)), reach
    scales = ((high - low) / (2**bits - 1)).clamp(min=1e-6).half()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    codes = ((groups / scales[:, None]).round() + zeros[:, None]).clamp(0, 2**bits - 1)
    meaning = (codes - zeros[:, None]) * scales[:, None]
    return codes.flatten(0, 1).int(), scales, zeros.int(), meaning.flatten(0, 1).T


def gptq(bits=4, group=128, sym=True, desc_act=False, layout="gptq"):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}

    def encode(weight):
        from vllm.model_executor.layers.quantization.utils.quant_utils import gptq_pack, pack_cols

        columns = weight.shape[1]
        size = columns if group < 0 else group
        codes, scales, zeros, meaning = round_to_integers(weight, bits, size, sym)
        shuffled = torch.randperm(columns, generator=torch.Generator().manual_seed(0))
        order = shuffled if desc_act else torch.arange(columns)
        return {
            "qweight": gptq_pack(codes[order], bits, *codes.shape),
            "qzeros": pack_cols(zeros - int(layout == "gptq"), bits, *zeros.shape),
            "scales": scales,
            "g_idx": (order // size).int(),
        }, meaning[:, order]

    return Format(lambda: config | {"desc_act": desc_act, "checkpoint_format": layout}, encode)


def _awq(weight):
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack

    codes, scales, zeros, meaning = round_to_integers(weight, 4, 128, False)
    qweight, qzeros = (awq_pack(values, 4, *values.shape) for values in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, meaning


_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
FORMATS = {
    "fp8-block": transformers_fp8([128, 128]),
    "fp8-block-e8m0": transformers_fp8([128, 128], "ue8m0"),
    "fp8-tensor": transformers_fp8(None),
    "ct-fp8-block": compressed_tensors("float-quantized", "FP8_BLOCK"),
    "ct-fp8-channel": compressed_tensors("float-quantized", "FP8_DYNAMIC"),
    "ct-fp8-tensor": compressed_tensors("float-quantized", "FP8"),
    "ct-int8": compressed_tensors("int-quantized", "W8A8"),
    "ct-int8-packed": compressed_tensors("pack-quantized", "W8A16"),
    "ct-int2": compressed_tensors("pack-quantized", "W4A16_ASYM", num_bits=2),
    "ct-int4": compressed_tensors("pack-quantized", "W4A16"),
    "ct-int4-32": compressed_tensors("pack-quantized", "W4A16", group_size=32),
    "ct-int4-zeros": compressed_tensors("pack-quantized", "W4A16_ASYM"),
    "mxfp4": compressed_tensors("mxfp4-pack-quantized", "MXFP4A16"),
    "nvfp4": compressed_tensors("nvfp4-pack-quantized", "NVFP4")._replace(encode=_nvfp4),
    "modelopt-nvfp4": modelopt("NVFP4", _modelopt_nvfp4),
    "modelopt-fp8": modelopt("FP8", transformers_fp8(None).encode),
    "modelopt-fp8-block": modelopt("FP8_PB_WO", _modelopt_fp8_blocks),
    "deepseek-fp4": Format(lambda: {"quant_method": "fp8"}, _deepseek_fp4),
    "gptq": gptq(),
    "gptq-zeros": gptq(group=64, sym=False),
    "gptq-v2": gptq(sym=False, layout="gptq_v2"),
    "gptq-rows": gptq(group=-1),
    "gptq-reordered": gptq(group=32, sym=False, desc_act=True),
    "gptq-8": gptq(bits=8, sym=False),
    "gptq-2": gptq(bits=2, sym=False),
    "awq": Format(lambda: _AWQ, _awq),
}


def save_shards(folder, tensors, shards=1):
    """In the order of their names, so that a cut may part a weight from its scale."""
    names, files = sorted(tensors), {}
    for number in range(shards):
        file = f"model-{number + 1:05}-of-{shards:05}.safetensors"
        chosen = names[len(names) * number // shards : len(names) * (number + 1) // shards]
        copies = {n: tensors[n].clone(memory_format=torch.contiguous_format) for n in chosen}
        save_file(copies, folder / (file if shards > 1 else "model.safetensors"))
        files |= dict.fromkeys(chosen, file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def copy_without_weights(source, folder, **config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    stated = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | config))


def save_quantised(source, folder, kind: Format, shards=1):
    """Quantises every linear layer of `source`. Returns what the new checkpoint stands for."""
    if "quantization" in (config := kind.config()):
        copy_without_weights(source, folder)
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        copy_without_weights(source, folder, quantization_config=config)
    meant, tensors = load_file(source / "model.safetensors"), {}
    for name, weight in meant.items():
        if _LINEAR.search(name):
            fields, meant[name] = kind.encode(weight)
            tensors |= {name.removesuffix("weight") + key: value for key, value in fields.items()}
        else:
            tensors[name] = weight
    save_shards(folder, tensors, shards)
    return meant
