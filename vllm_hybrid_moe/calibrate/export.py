"""Everything of a model but its experts, copied into a prepared folder."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from vllm_hybrid_moe.calibrate.work import writing_in
from vllm_hybrid_moe.checkpoint.config import CONFIG_FILE, MODELOPT_FILE, read_config
from vllm_hybrid_moe.checkpoint.files import LICENCE_FILES, SMALL_FILES
from vllm_hybrid_moe.checkpoint.gguf_paths import is_gguf
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.checkpoint.safetensors_header import INDEX
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.routing.profile import PROFILE_FILE

SHARD_BYTES = 2**30
SHARDS = "model-*-of-*.safetensors"
# A GGUF file's configuration may come from a prepared folder.
_NOT_COPIED = (".index.json", PROFILE_FILE, "report.json")


def copied_files(source: Checkpoint) -> list[Path]:
    found = (path for kind in SMALL_FILES + LICENCE_FILES for path in source.folder.glob(kind))
    left = (*_NOT_COPIED, MODELOPT_FILE) if is_gguf(source.name) else _NOT_COPIED
    return [path for path in found if path.is_file() and not path.name.endswith(left)]


class DenseExport:
    """A shard appears whole or not at all, and one that is there is not written again."""

    def __init__(self, source: Checkpoint, folder: Path) -> None:
        self._source, self._folder, self._entries = source, folder, source.source.dense_entries
        groups: dict[frozenset[Path], list[list[str]]] = defaultdict(lambda: [[]])
        for name, entry in self._entries.items():
            shards = groups[entry.files]
            if sum(self._entries[kept].size for kept in shards[-1]) > SHARD_BYTES:
                shards.append([])
            shards[-1].append(name)
        shards = [names for group in groups.values() for names in group]
        self._shards = {
            folder / f"model-{number:05}-of-{len(shards):05}.safetensors": names
            for number, names in enumerate(shards, 1)
        }

    def pending(self) -> list[tuple[frozenset[Path], Callable[[], None]]]:
        """For each shard still to write, the source's files that it needs and what writes it."""
        return [
            (self._entries[names[0]].files, partial(self._write, path))
            for path, names in self._shards.items()
            if not path.exists()
        ]

    def _write(self, path: Path) -> None:
        tensors = dict(self._source.checked_dense_tensors(self._shards[path]))
        unfinished = path.with_suffix(".part")
        with writing_in(self._folder):
            try:
                save_file(tensors, unfinished, {"format": "pt"})
            except SafetensorError as error:
                raise HybridMoEError(f"Cannot write {path} ({error}). Make room.") from None
            # safetensors lets only the owner read it. A new file shows the user's umask.
            (index := self._folder / INDEX).touch()
            shutil.copymode(index, unfinished)
            unfinished.replace(path)

    def finish(self) -> None:
        for _, write in self.pending():
            write()
        source, folder = self._source, self._folder
        shard_of = {name: path.name for path, names in self._shards.items() for name in names}
        index = {"metadata": {"total_size": source.dense_bytes}, "weight_map": shard_of}
        with writing_in(folder):
            (folder / INDEX).write_text(json.dumps(index, indent=1))
            for path in copied_files(source):
                shutil.copyfile(path, folder / path.name)
            if read_config(folder) != source.config:
                (folder / CONFIG_FILE).write_text(json.dumps(source.config, indent=2))
