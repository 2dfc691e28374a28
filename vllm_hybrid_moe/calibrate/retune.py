"""The steps of `tune`: a new profile for a new target, new text, or a server's counts."""

import hashlib
import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.calibrate.evaluation import Judge
from vllm_hybrid_moe.calibrate.model import load_tokenizer
from vllm_hybrid_moe.calibrate.own_text import write_windows
from vllm_hybrid_moe.calibrate.record import record_inputs
from vllm_hybrid_moe.calibrate.row_tuning import tuner_for
from vllm_hybrid_moe.calibrate.sample import FOLDER, HELD_OUT, WINDOW, Sample
from vllm_hybrid_moe.calibrate.source import unquantised
from vllm_hybrid_moe.calibrate.text import calibration_windows
from vllm_hybrid_moe.calibrate.tuning import MEASUREMENTS, Target, config_digest, open_judge
from vllm_hybrid_moe.calibrate.work import WorkFolder, alone_in, writing_in
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.rules import profile_for
from vllm_hybrid_moe.pack.origin import source_of
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.store import cached_packs, open_pack, profile_folder
from vllm_hybrid_moe.paths import cache_folder, expanded
from vllm_hybrid_moe.routing.count_file import read_counts, write_counts
from vllm_hybrid_moe.routing.counts import expert_uses
from vllm_hybrid_moe.routing.drift import MIN_TOKENS

logger = logging.getLogger(__name__)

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


def _record(judge: Judge, folder: Path, windows: Tensor | None) -> None:
    original = judge.source()
    if windows is None:
        windows = write_windows(judge.model, NEW_WINDOWS, WINDOW)
    work, block_energy = WorkFolder(folder / ".tuning"), _block_energy(folder, judge.experts.pack)
    text = hashlib.sha256(windows.numpy().tobytes()).hexdigest()
    work.start({"text": text, "config": config_digest(judge.checkpoint)})
    with judge.model.using(unquantised(original)):
        record_inputs(judge.model, windows, 0, work)
    Sample.from_record(judge.model, windows, work, list(judge.shapes), block_energy).save(folder)
    shutil.rmtree(work.path)


def _recipe(cached: Pack) -> Any:
    return Settings.parse({"recipe": cached.origin.recipe}).recipe


def _model_of(pack: Path, source: str | None) -> Checkpoint:
    try:
        checkpoint = Checkpoint(*source_of(Pack(pack), source))
    except HybridMoEError as error:
        raise HybridMoEError(f"{error}\nName the pack's model with --reference.") from None
    if checkpoint.stamp not in pack.name:
        raise HybridMoEError(
            f"{checkpoint.name} is not served from {pack}: it is another model, or has changed. "
            "Name the model in place of the pack."
        )
    return checkpoint


def _open(model: str, revision: str | None, source: str | None) -> tuple[Checkpoint, Pack]:
    """`model` may be a pack's path. One that has no pack is converted."""
    path = expanded(model)
    if path.is_file() and path.resolve().parent == cache_folder().resolve():
        checkpoint, cached = _model_of(path, source), [path]
    else:
        checkpoint = Checkpoint(str(path.parent) if path.name == PACK_FILE else model, revision)
        is_prepared = (checkpoint.folder / PACK_FILE).exists()
        if is_prepared and not path.exists():
            raise HybridMoEError(
                f"{model} is a prepared folder on the hub. Tune a copy: `hf download {model} "
                "--local-dir DIR` makes one."
            )
        cached = [] if is_prepared else cached_packs(checkpoint)
    if len(cached) > 1:
        raise HybridMoEError(
            f"{model} has several packs. Name the one with the recipe that your server logs:\n"
            + "\n".join(map(str, cached))
        )
    recipe = _recipe(Pack(cached[0])) if cached else "auto"
    return checkpoint, open_pack(checkpoint, Settings(recipe=recipe))


def retune(
    model: str,
    target: Target,
    calibration: Path | None = None,
    source: str | None = None,
    routing: Path | None = None,
    revision: str | None = None,
) -> dict[str, Any]:
    """New text or an edited config.json renews the kept sample, which needs the source model.

    With no sample and no text, the model writes some. With `routing` alone, the thresholds stay.
    """
    checkpoint, pack = _open(model, revision, source)
    logger.info("Tuning %s", pack.path)
    folder, counts, windows = profile_folder(pack.path), {}, None
    kept, recipe = folder / KEPT_COUNTS, "auto" if pack.path.name == PACK_FILE else _recipe(pack)
    with alone_in(folder):
        if routing or (kept.exists() and not calibration):
            counts = _served_counts(routing or kept, pack, checkpoint.family.top_k)
        if calibration:
            tokenizer = load_tokenizer(checkpoint)
            windows = calibration_windows(calibration, tokenizer, WINDOW, NEW_WINDOWS, HELD_OUT)
        keeps_thresholds = routing and not calibration and target == Target()
        current = profile_for(pack, range(checkpoint.family.depth)) if keeps_thresholds else None
        judge, config = open_judge(checkpoint, source, recipe), config_digest(checkpoint)
        if calibration or not Sample.is_in(folder):
            _record(judge, folder, windows)
            kept.unlink(missing_ok=True)
        elif WorkFolder(folder / MEASUREMENTS).job().get("config") not in (None, config):
            logger.info("config.json has changed, so the unquantised model must run again.")
            _record(judge, folder, Sample.load(folder).windows.clone())
        tuner = tuner_for(judge, Sample.load(folder))
        figures = tuner.refresh(current, counts) if current else tuner.tune(target, counts)
        if routing:
            with writing_in(folder):
                write_counts(kept, pack, counts)
        return figures
