"""Converting from the hub with no room for the whole checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from vllm_hybrid_moe.checkpoint.config import CONFIG_FILE
from vllm_hybrid_moe.checkpoint.files import Files, split_files
from vllm_hybrid_moe.checkpoint.gguf_paths import is_gguf, on_hub
from vllm_hybrid_moe.checkpoint.hub import HubFiles
from vllm_hybrid_moe.checkpoint.hub_requests import uses_modelscope
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.checkpoint.safetensors_header import read_tensors
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.paths import expanded

Needs = frozenset[Path]
UNKNOWN_IDENTITY = "0" * 32


def is_read_whole(model: str, revision: str | None) -> bool:
    """ModelScope's library cannot read a part of a file."""
    return uses_modelscope() or is_on_this_machine(model, revision)


def is_on_this_machine(model: str, revision: str | None) -> bool:
    """As a path, or whole in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    def cached(repository: str, file: str | Path) -> Path | None:
        try:
            found = try_to_load_from_cache(repository, str(file), revision=revision)
        except ValueError:
            return None
        return Path(found) if isinstance(found, str) else None

    if is_gguf(model):
        named = on_hub(model)
        return not named or all(cached(named[0], part) for part in split_files(named[1]))
    if expanded(model).is_dir():
        return True
    try:
        return bool(
            (config := cached(model, CONFIG_FILE)) and read_tensors(Files(config.parent), model)
        )
    except HybridMoEError:
        return False


def has_weights(model: str, revision: str | None) -> bool:
    """On this machine. A folder may hold only a configuration."""
    is_bare = (folder := expanded(model)).is_dir() and not any(folder.glob("*.safetensors"))
    return not is_bare and is_on_this_machine(model, revision)


class FetchedCheckpoint(Checkpoint):
    """Weights can be read only during `reading_order`, which keeps their shards in `scratch`."""

    files: HubFiles

    def __init__(self, model: str, revision: str | None, scratch: Path, config: str | None) -> None:
        self._scratch = scratch
        # Whatever else reads shards does so while they are here.
        self.errands: list[tuple[Needs, Callable[[], None]]] = []
        super().__init__(model, revision, config=config)
        # It takes every shard to find.
        self.identity = UNKNOWN_IDENTITY

    def _open(
        self, model: str | Path, names: Iterable[str], revision: str | None, cache: str | None
    ) -> Files:
        return HubFiles(str(model), self._scratch, revision)

    @property
    def stamp(self) -> str:
        return repr((self.name, self.files.commit, self.config))

    def reading_order(self, layers: Sequence[int]) -> Iterator[tuple[int, Sequence[int]]]:
        runs: dict[Needs, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for layer in layers:
            for expert in range(self.spec_of(layer).experts):
                runs[self.expert_files(layer, expert)][layer].append(expert)
        for needs in self._visit({*runs, *(needs for needs, _ in self.errands)}):
            for errand in (errand for wanted, errand in self.errands if wanted == needs):
                errand()
            yield from runs[needs].items()

    def _visit(self, pending: set[Needs]) -> Iterator[Needs]:
        """Each shard is fetched once. What is here already is used up first, so little is held."""
        held: set[Path] = set()
        while pending:
            needs = min(
                pending, key=lambda n: (len(n - held), not n & held, sorted(n - held), sorted(n))
            )
            self.files.fetch(sorted(needs - held))
            yield needs
            pending.remove(needs)
            done = {shard for shard in needs if not any(shard in others for others in pending)}
            for shard in done:
                shard.unlink()
            held = (held | needs) - done
