"""The steps of `prepare`, in order."""

import hashlib
import logging
import shutil
from pathlib import Path
from typing import Any

import torch

from vllm_hybrid_moe import __version__
from vllm_hybrid_moe.adapters.skeleton import require_known_type
from vllm_hybrid_moe.calibrate.allocation import MeanRecipe
from vllm_hybrid_moe.calibrate.export import SHARDS, DenseExport, copied_files
from vllm_hybrid_moe.calibrate.model import StagedModel, load_tokenizer
from vllm_hybrid_moe.calibrate.own_text import write_windows
from vllm_hybrid_moe.calibrate.packing import Packer
from vllm_hybrid_moe.calibrate.record import record_gradients, record_inputs, recorded_layers
from vllm_hybrid_moe.calibrate.row_tuning import tuner_for
from vllm_hybrid_moe.calibrate.sample import FOLDER, HELD_OUT, WINDOW, Sample
from vllm_hybrid_moe.calibrate.source import best_device, unquantised
from vllm_hybrid_moe.calibrate.text import calibration_windows, has_tools
from vllm_hybrid_moe.calibrate.tool_chats import tool_prompts
from vllm_hybrid_moe.calibrate.tuning import Target, open_judge
from vllm_hybrid_moe.calibrate.work import JOB_FILE, WorkFolder, alone_in, writing_in
from vllm_hybrid_moe.checkpoint.config import read_config
from vllm_hybrid_moe.checkpoint.families import Family
from vllm_hybrid_moe.checkpoint.fetching import FetchedCheckpoint, is_read_whole
from vllm_hybrid_moe.checkpoint.gguf_paths import is_gguf
from vllm_hybrid_moe.checkpoint.reader import PACK_FILE, Checkpoint
from vllm_hybrid_moe.checkpoint.stated_family import stated_family
from vllm_hybrid_moe.config import EXACT, SOURCE, Recipe, RowRecipe
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import groups_in
from vllm_hybrid_moe.machine import total_memory, usable_cores
from vllm_hybrid_moe.pack.convert import convert, recipe_of_size, uniform_shape
from vllm_hybrid_moe.pack.layer import Plane, bits_for_each_weight
from vllm_hybrid_moe.pack.origin import remember_source
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.writer import relabel
from vllm_hybrid_moe.paths import LOCK_FILE, expanded
from vllm_hybrid_moe.routing.profile import PROFILE_FILE

logger = logging.getLogger(__name__)

FULL_RECIPE, QUICK_RECIPE = RowRecipe(5), RowRecipe(6)
FULL_WINDOWS, QUICK_WINDOWS, MIN_WINDOWS = 40, 8, 2 * HELD_OUT
TRACED_WINDOWS = 8
WORK_FOLDER, FETCHED_FOLDER = ".work", ".fetched"

Chosen = MeanRecipe | RowRecipe | str
# A number is the most bits that the pack may store for a weight.
Asked = Chosen | float | None


def _default_workers(source: Checkpoint) -> int:
    """As many as there are cores, within half of the memory."""
    hidden, intermediate = source.family.hidden, source.family.intermediate
    each = 2**29 + 64 * max(hidden, intermediate) ** 2 + 128 * hidden * intermediate
    return max(1, min(usable_cores(), total_memory() // 2 // each))


def check_output(folder: Path) -> None:
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    # Somebody else's .work must not be taken for an unfinished run, and cleared.
    if names - {LOCK_FILE, FETCHED_FOLDER} and not (folder / WORK_FOLDER / JOB_FILE).exists():
        cure = "`hybrid-moe tune` changes its profile. " * (PACK_FILE in names)
        raise HybridMoEError(f"{folder} is not empty. {cure}To prepare a model, name a new folder.")


def _locate(model: str) -> str:
    """The source must be found again from any directory."""
    path = expanded(model)
    # The parts of a GGUF file are found by name, which a link's target may not keep.
    return str(path.resolve() if path.is_dir() else path.absolute() if path.exists() else model)


def _check_source(source: Checkpoint, family: Family | None) -> None:
    source.family = family or source.family
    if not is_gguf(source.name) and source.files.size(source.folder / PACK_FILE) is not None:
        raise HybridMoEError(f"{source.name} is prepared already. Name the unquantised model.")
    source.check_convertible()


def _choose_recipe(source: Checkpoint, asked: Asked, usual: RowRecipe) -> Chosen:
    if isinstance(asked, float | int):
        return recipe_of_size(source, asked)
    recipe = asked or (EXACT if source.four_bit else usual)
    if isinstance(recipe, str):
        # Both refuse what cannot be done, which is better known before calibration than after.
        uniform_shape(source, recipe).format.require_encoder()
    return recipe


def _whole_bits(recipe: MeanRecipe, flag: str) -> Recipe:
    if any(bits % 1 for bits in recipe):
        raise HybridMoEError(
            f'{flag} gives every matrix the same bits. Use a recipe such as "2+2".'
        )
    return Recipe(*map(int, recipe))


def _start(folder: Path, source: Checkpoint, job: dict[str, Any]) -> WorkFolder:
    """Clears away what an unfinished run of another job left."""
    work = WorkFolder(folder / WORK_FOLDER)
    # Another model's chat template, say, would otherwise be served with this one.
    note = work.path / "copied"
    copied = note.read_text().splitlines() if note.exists() else []
    work.start(job | {"release": __version__, "source": source.stamp})
    if not work.has("started"):
        for name in (PACK_FILE, PROFILE_FILE, *copied, *(p.name for p in folder.glob(SHARDS))):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / FOLDER, ignore_errors=True)
        with writing_in(folder):
            note.write_text("\n".join(path.name for path in copied_files(source)))
        work.save("started")
    return work


def prepare_without_calibration(
    model: str,
    folder: Path,
    recipe: Asked = None,
    config: str | None = None,
    revision: str | None = None,
    family: Family | None = None,
) -> dict[str, Any]:
    """Never runs the model, and from the hub never holds the whole of it. It resumes if killed."""
    check_output(folder)
    model = _locate(model)
    source = Checkpoint(model, revision, config=config) if is_read_whole(model, revision) else None
    with alone_in(folder):
        source = source or FetchedCheckpoint(model, revision, folder / FETCHED_FOLDER, config)
        _check_source(source, family)
        chosen = _choose_recipe(source, recipe, QUICK_RECIPE)
        plain = (
            _whole_bits(chosen, "--no-calibration") if isinstance(chosen, MeanRecipe) else chosen
        )
        work = _start(folder, source, {"recipe": str(plain)})
        dense, path = DenseExport(source, folder), work.path / PACK_FILE
        if isinstance(source, FetchedCheckpoint):
            source.errands = dense.pending()
        if not path.exists():
            convert(source, path, plain)
        dense.finish()
        if isinstance(source, FetchedCheckpoint):
            relabel(path, Checkpoint(folder).identity)
        path.replace(folder / PACK_FILE)
        shutil.rmtree(folder / FETCHED_FOLDER, ignore_errors=True)
        shutil.rmtree(work.path)
    remember_source(pack := Pack(folder / PACK_FILE), source)
    return {
        "recipe": pack.origin.recipe,
        "stored_bits": bits_for_each_weight([n.shape for n in pack.layers.values()], *Plane),
        "expert_bytes": pack.nbytes,
        "dense_bytes": source.dense_bytes,
    }


def prepare(
    model: str,
    folder: Path,
    calibration: Path | None = None,
    recipe: Asked = None,
    quick: bool = False,
    windows: int | None = None,
    workers: int | None = None,
    config: str | None = None,
    revision: str | None = None,
    family: Family | None = None,
) -> dict[str, Any]:
    """Returns the figures of the default profile. The same call picks up a run that was killed."""
    if quick and isinstance(recipe, MeanRecipe):
        _whole_bits(recipe, "--quick")
    if windows and windows < MIN_WINDOWS:
        raise HybridMoEError(f"Calibration needs {MIN_WINDOWS} windows. Raise --windows.")
    check_output(folder)
    if not is_gguf(model):  # before the download
        require_known_type(model, stated := read_config(_locate(model), revision))
        stated_family(stated, model)
    source = Checkpoint(_locate(model), revision, config=config)
    _check_source(source, family)
    chosen = _choose_recipe(source, recipe, QUICK_RECIPE if quick else FULL_RECIPE)
    count = windows or (QUICK_WINDOWS if quick or chosen in (EXACT, SOURCE) else FULL_WINDOWS)
    tokenizer, given = load_tokenizer(source), None
    if calibration:
        given = calibration_windows(calibration, tokenizer, WINDOW, count, MIN_WINDOWS)
        if (
            not isinstance(chosen, str)
            and any(tool_prompts(tokenizer))
            and not has_tools(calibration)
        ):
            logger.warning(
                "%s has few or no chats with tools, so this pack may call tools less reliably. "
                'For an agent, add JSON Lines records with "tools", or leave --calibration out.',
                calibration,
            )
    text = count if given is None else hashlib.sha256(given.numpy().tobytes()).hexdigest()

    with alone_in(folder):
        work = _start(folder, source, {"text": text, "recipe": str(chosen), "quick": quick})
        if not work.has("packed"):
            DenseExport(source, folder).finish()
            # From the copy, which is mapped even where the source has to be decoded.
            staged = StagedModel(Checkpoint(folder), unquantised(source), best_device())
            if not work.has("windows"):
                tokens = write_windows(staged, count, WINDOW) if given is None else given
                work.save("windows", tokens=tokens)
            _pack(staged, source, work, chosen, quick, workers or _default_workers(source))
            del staged
        if (work.path / PACK_FILE).exists():
            (work.path / PACK_FILE).replace(folder / PACK_FILE)
        remember_source(Pack(folder / PACK_FILE), source)
        tuner = tuner_for(open_judge(Checkpoint(folder)), Sample.load(folder))
        figures = tuner.tune(Target(), counts={})
        shutil.rmtree(work.path)
    return figures


def _pack(
    model: StagedModel,
    source: Checkpoint,
    work: WorkFolder,
    recipe: Chosen,
    quick: bool,
    workers: int,
) -> None:
    windows, path = work.load("windows")["tokens"], work.path / PACK_FILE
    fitted, layers = len(windows) - HELD_OUT, recorded_layers(source)
    traced = 0 if quick or isinstance(recipe, str) else min(TRACED_WINDOWS, fitted)
    record_inputs(model, windows, traced, work)
    if traced:
        record_gradients(model, traced, work)

    packer = Packer(source, work, fitted * WINDOW, quick, workers)
    if isinstance(recipe, str):
        if not path.exists():
            packer.write_named(path, recipe)
        # The neurons stay in their own order, so no block is worth more than another.
        energy = torch.ones(len(layers), groups_in(source.family.intermediate))
    else:
        if not path.exists():
            packer.write(path, recipe)
        energy = packer.block_energy()
    Sample.from_record(model, windows, work, layers, energy).save(work.path.parent)
    work.save("packed")
