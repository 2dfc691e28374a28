"""Time and memory of converting one DeepSeek-V3 layer from FP8.

python benchmarks/conversion.py FOLDER [--experts N]

It writes 11.3 GB of random weights in FOLDER, then a pack of 8.5 GB, and removes both.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from vllm_hybrid_moe.calibrate.prepare import prepare_without_calibration

HIDDEN, INTERMEDIATE, BLOCK, EXPERTS = 7168, 2048, 128, 256
# With its prediction layer.
MOE_LAYERS = 59


def write_layer(folder: Path, experts: int) -> None:
    torch.manual_seed(0)
    # As in a real block, the largest value is near the type's 448.
    values = (torch.randn(HIDDEN * INTERMEDIATE) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    inward, outward = (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    for expert in range(experts):
        tensors = {}
        for part, shape in {"gate": inward, "up": inward, "down": outward}.items():
            name = f"model.layers.0.mlp.experts.{expert}.{part}_proj.weight"
            shifted = values.view(torch.uint8).roll(int(torch.randint(len(values), ())))
            tensors[name] = shifted.view(values.dtype).view(shape)
            scales = torch.rand(shape[0] // BLOCK, shape[1] // BLOCK)
            tensors[f"{name}_scale_inv"] = (1 + scales) * 1e-4
        save_file(tensors, folder / f"expert-{expert}.safetensors")
    save_file({"model.norm.weight": torch.ones(HIDDEN)}, folder / "dense.safetensors")
    config = {
        "model_type": "deepseek_v3",
        "hidden_size": HIDDEN,
        "moe_intermediate_size": INTERMEDIATE,
        "n_routed_experts": experts,
        "num_experts_per_tok": min(8, experts),
        "num_hidden_layers": 1,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]},
    }
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--experts", type=int, default=EXPERTS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        write_layer(source := Path(scratch), args.experts)
        wall, processor = time.perf_counter(), time.process_time()
        prepare_without_calibration(str(source), source / "prepared")
        wall, processor = time.perf_counter() - wall, time.process_time() - processor

    speed = args.experts * 3 * HIDDEN * INTERMEDIATE / processor
    whole = MOE_LAYERS * EXPERTS / args.experts * processor
    print(f"{wall:.0f} s, {processor:.0f} core-seconds: {speed / 1e6:.1f} M weights a core-second")
    print(f"The whole model: {whole / 3600:.1f} core-hours")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
