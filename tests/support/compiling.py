"""Compiles the launches of a layer for a GPU that is not there. Prints one JSON report.

Run as `python -m support.compiling ARCHITECTURE CODE`, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from support.layers import ACTIVATION_SPECS, ROW_FORMATS, WEIGHT_FORMATS
from vllm_hybrid_moe.layout import GROUP, SWIGLU
from vllm_hybrid_moe.pack.layer import LayerShape, PackedLayer
from vllm_hybrid_moe.routing.counts import counts_size
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.router import Router
from vllm_hybrid_moe.triton_kernels.expert_pass import ExpertPass
from vllm_hybrid_moe.triton_kernels.launch import recording
from vllm_hybrid_moe.triton_kernels.operands import DeviceLayer, Routes, Store
from vllm_hybrid_moe.triton_kernels.router import DeviceRouter
from vllm_hybrid_moe.triton_kernels.settings import GENERATIONS

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d\s+)?([^;]+);")
# Between them they have every activation.
OTHER_CODES = {
    "mxfp4": (2880, 2880, ACTIVATION_SPECS["gpt-oss"]),
    "int4-32-bf16": (7168, 2048, ACTIVATION_SPECS["gelu-tanh"]._replace(gate_on_input=True)),
    "int4-64-fp32-zeros": (2688, 1856, ACTIVATION_SPECS["ungated"]),
    "int4-128-fp16-zeros": (4096, 1536, ACTIVATION_SPECS["gelu"]),
    "paper": (7168, 2048, SWIGLU),
    "trellis": (7168, 2048, SWIGLU),
    "nvfp4": (7168, 2048, SWIGLU),
}
OTHER_CODES |= {name: OTHER_CODES[name.removesuffix("-rows")] for name in ROW_FORMATS}
OTHER_CODES |= {
    "mxfp4-rows": (3584, 3072, ACTIVATION_SPECS["situ"]),
    "paper": (7168, 2048, ACTIVATION_SPECS["step"]),
}


def pretend(architecture):
    """Triton then specialises and compiles a launch exactly as it would on that GPU."""
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def router_launches(tokens, router, rule, experts, blocks):
    flags, offsets = empty(tokens, dtype=torch.uint8), empty(2, experts, dtype=torch.int64)
    out, uses = Routes.empty(tokens, router.top_k, "meta"), empty(experts, dtype=torch.int32)
    with recording() as launches:
        counts = empty(counts_size(experts), dtype=torch.int64)
        sizes = (experts, router.top_k, blocks)
        device_router = DeviceRouter(router, rule, *sizes, "meta", (1, 2), counts)
        logits = empty(tokens, experts, dtype=torch.bfloat16)
        device_router.route(logits, flags, offsets, out, uses, sent=out)
    return launches


def nested(hidden, intermediate, recipes):
    return LayerShape(hidden, intermediate, np.array([[recipe, recipe] for recipe in recipes]))


def layer_launches(tokens, settings, shape, grouped, dtype=torch.bfloat16):
    top_k, experts, hidden, blocks = 8, shape.experts, shape.hidden, shape.blocks
    biases = empty(experts, shape.bias_floats) if shape.activation_spec.biased else None
    table = shape.format.codebook_shape
    codebook = table and empty(*table, dtype=torch.int8)
    packed = PackedLayer(
        shape, empty(hidden), (), biases, codebook, shape.format.row_tables(hidden)
    )
    layer = DeviceLayer.of("meta", packed)
    selects = shape.format.by_neuron
    scratch = ExpertPass(tokens, top_k, experts, hidden, blocks, dtype, "meta", settings, selects)
    store = Store(empty(16, dtype=torch.uint8), empty(experts, dtype=torch.int64))
    x, padded = empty(tokens, hidden, dtype=dtype), empty(tokens, layer.groups * GROUP)
    with recording() as launches:
        step = scratch.begin(
            x, layer, Routes.empty(tokens, top_k, "meta"), padded, grouped, range(0)
        )
        step.write_partials(store, empty(tokens, top_k, blocks, 2, GROUP))
        step.run_base(store, store)
        if grouped or selects:
            step.run_full(store, store)
        step.finish(empty(2, *padded.shape), x)
    return launches


def dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def loops(sass):
    """The opcodes of each loop, found by its backward branch."""
    code = [(int(address, 16), text) for address, text in INSTRUCTION.findall(sass)]
    for address, text in code:
        target = re.match(r"BRA.*0x([0-9a-f]+)", text)
        if target and (start := int(target[1], 16)) < address:
            yield [text.split()[0] for at, text in code if start <= at <= address]


def compile_launch(launch):
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)


def describe(launch, *at_other_token_counts):
    compiled = compile_launch(launch)
    usage = dump(compiled.asm["cubin"], "-res-usage")
    resources = {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", usage)}
    return {
        "kernel": compiled.name,
        "constants": launch.constants,
        "recompiles": any(compile_launch(other) is not compiled for other in at_other_token_counts),
        "registers": resources["REG"],
        "spilled": resources["STACK"] + resources["LOCAL"],
        "shared": compiled.metadata.shared,
        "loops": list(loops(dump(compiled.asm["cubin"], "-sass"))),
    }


def nested_launches(tokens, settings):
    deepseek = Router(8, "sigmoid", scale=2.5, bias=empty(256), groups=8, top_groups=4)
    rule = Rule(2, 0.2, 0.3, False, (0.1,) * 16, (1.0,) * 256, (1.0,) * 256, bytes(2 * 256**2))
    return [
        *router_launches(tokens, deepseek, rule, 256, 16),
        *router_launches(tokens, Router(6), Rule(token_averaged=True), 64, 11),
        *layer_launches(tokens, settings, nested(7168, 2048, [(2, 2), (3, 2), (4, 3)]), False),
        *layer_launches(tokens, settings, nested(7168, 2048, [(3, 2)]), True),
        # The most bits, at padded sizes: the four launches from run_full on.
        *layer_launches(tokens, settings, nested(2880, 1408, [(4, 3)]), True, torch.float16)[-4:],
    ]


def coded_launches(tokens, settings, name):
    hidden, intermediate, activation_spec = OTHER_CODES[name]
    shape = LayerShape.uniform(1, hidden, intermediate, WEIGHT_FORMATS[name], activation_spec)
    return [n for form in (False, True) for n in layer_launches(tokens, settings, shape, form)]


def main(architecture, code):
    pretend(architecture)
    launches = nested_launches if code == "nested" else partial(coded_launches, name=code)
    steps = [launches(tokens, GENERATIONS[architecture]) for tokens in (3, 1, 240)]
    report = [describe(*launches) for launches in zip(*steps, strict=True)]
    json.dump(report, sys.stdout, default=str)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
