"""The steps of `tune`: a new profile for a new target, new text, or a server's counts."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.calibrate.evaluation import Judge
from vllm_hybrid_moe.calibrate.model import load_tokenizer
from vllm_hybrid_moe.calibrate.record import record_inputs
from vllm_hybrid_moe.calibrate.row_tuning import tuner_for
from vllm_hybrid_moe.calibrate.sample import FOLDER, HELD_OUT, WINDOW, Sample
from vllm_hybrid_moe.calibrate.source import unquantised
from vllm_hybrid_moe.calibrate.text import calibration_windows
from vllm_hybrid_moe.calibrate.tuning import Target, open_judge
from vllm_hybrid_moe.calibrate.work import WorkFolder, alone_in, writing_in
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.rules import profile_for
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.routing.count_file import read_counts, write_counts
from vllm_hybrid_moe.routing.counts import expert_uses
from vllm_hybrid_moe.routing.drift import MIN_TOKENS

NEW_WINDOWS = 2 * HELD_OUT
# The last counts that were given. They speak for the workload until there is new text.
KEPT_COUNTS = Path(FOLDER, "routing")


def _served_counts(path: Path, pack: Pack, top_k: int) -> dict[int, np.ndarray]:
    counts = read_counts(path, pack)
    tokens = int(min(map(np.sum, map(expert_uses, counts.values())), default=0)) // top_k
    if tokens < MIN_TOKENS:
        raise HybridMoEError(
            f"{path} has counted {tokens:,} tokens, and at least {MIN_TOKENS:,} are needed. "
            "Let the server run longer."
        )
    return counts


def _block_energy(folder: Path, pack: Pack) -> Tensor:
    """With no sample to say otherwise, the neurons are taken to be unsorted."""
    if Sample.is_in(folder):
        return Sample.load(folder).block_energy.clone()
    return torch.stack([torch.ones(layer.shape.blocks) for layer in pack.layers.values()])


def _record(judge: Judge, windows: Tensor) -> Sample:
    folder, original = judge.checkpoint.folder, judge.source()
    work, block_energy = WorkFolder(folder / ".tuning"), _block_energy(folder, judge.experts.pack)
    work.start({"text": hashlib.sha256(windows.numpy().tobytes()).hexdigest()})
    with judge.model.using(unquantised(original)):
        record_inputs(judge.model, windows, 0, work)
    sample = Sample.from_record(judge.model, windows, work, list(judge.shapes), block_energy)
    sample.save(folder)
    shutil.rmtree(work.path)
    return sample


def retune(
    folder: Path,
    target: Target,
    calibration: Path | None = None,
    source: str | None = None,
    routing: Path | None = None,
) -> dict[str, Any]:
    """New text replaces the folder's sample, and only that needs the unquantised model.

    With `routing` alone, the thresholds stay as they are.
    """
    if not (folder / PACK_FILE).exists():
        raise HybridMoEError(
            f"{folder} has no {PACK_FILE}. Give a local folder that `hybrid-moe prepare` has "
            "finished."
        )
    kept = folder / KEPT_COUNTS
    with alone_in(folder):
        checkpoint, pack, counts = Checkpoint(folder), Pack(folder / PACK_FILE), {}
        if routing or (kept.exists() and not calibration):
            counts = _served_counts(routing or kept, pack, checkpoint.family.top_k)
        if calibration:
            tokenizer = load_tokenizer(checkpoint)
            windows = calibration_windows(calibration, tokenizer, WINDOW, NEW_WINDOWS, HELD_OUT)
        else:
            sample = Sample.load(folder)
        keeps_thresholds = routing and not calibration and target == Target()
        current = profile_for(pack, range(checkpoint.family.depth)) if keeps_thresholds else None
        judge = open_judge(folder, source)
        if calibration:
            sample = _record(judge, windows)
            kept.unlink(missing_ok=True)
        tuner = tuner_for(judge, sample)
        figures = tuner.refresh(current, counts) if current else tuner.tune(target, counts)
        if routing:
            with writing_in(folder):
                write_counts(kept, pack, counts)
        return figures
