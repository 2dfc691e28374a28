"""Random access to a model's files: one expert, or the dense tensors, at a time."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from statistics import mode

from torch import Tensor

from vllm_hybrid_moe.checkpoint.config import CONFIG_FILE, Quantisation, read_config
from vllm_hybrid_moe.checkpoint.families import Family, MoeSpec
from vllm_hybrid_moe.checkpoint.files import (
    SMALL_FILES,
    Files,
    model_folder,
    read_json,
    split_files,
)
from vllm_hybrid_moe.checkpoint.gguf_config import config_of, text_model
from vllm_hybrid_moe.checkpoint.gguf_file import GgufFile
from vllm_hybrid_moe.checkpoint.gguf_folder import small_files_of
from vllm_hybrid_moe.checkpoint.gguf_model import GgufModel
from vllm_hybrid_moe.checkpoint.gguf_paths import config_folder, is_gguf, on_hub
from vllm_hybrid_moe.checkpoint.places import Finder, Place
from vllm_hybrid_moe.checkpoint.safetensors_model import SafetensorsModel
from vllm_hybrid_moe.checkpoint.stated_family import stated_family
from vllm_hybrid_moe.checkpoint.weights import Inexact
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import FourBit
from vllm_hybrid_moe.formats.expert import Biases, CodedMatrix, Expert
from vllm_hybrid_moe.layout import SWIGLU, ActivationSpec
from vllm_hybrid_moe.paths import expanded

logger = logging.getLogger(__name__)

PACK_FILE = "experts.gguf"
_SAMPLED_VALUES = 1024


class Checkpoint:
    """`model` is a folder, a hub name, or a GGUF file here or on the hub.

    `config` names a model whose configuration and tokenizer replace a GGUF file's own. They are in
    `folder`, whatever the source.
    """

    def __init__(
        self,
        model: str | Path,
        revision: str | None = None,
        download_dir: str | None = None,
        config: str | Path | None = None,
    ) -> None:
        self.name, self.revision = str(model), revision
        self.source: SafetensorsModel | GgufModel
        if is_gguf(model):
            given = config_folder(model, config)
            repository, file = on_hub(model) or (expanded(model).parent, Path(Path(model).name))
            self.files = self._open(repository, map(str, split_files(file)), revision, download_dir)
            gguf = GgufFile(self.files, self.files.folder / file)
            self.config = (
                text_model(read_json(given / CONFIG_FILE), gguf) if given else config_of(gguf)
            )
            self.source = GgufModel(gguf, self.config)
            self.folder = given or small_files_of(gguf, self.config)
        else:
            patterns = [*SMALL_FILES, "*.safetensors", PACK_FILE]
            self.files = self._open(model, patterns, revision, download_dir)
            self.folder = self.files.folder
            self.config = read_config(self.folder)
            self.source = SafetensorsModel(self.files, self.config, self.name)

    @cached_property
    def family(self) -> Family:
        """Whoever has vLLM's description of the model puts that here first."""
        return stated_family(self.config, self.name)

    def _open(
        self, model: str | Path, names: Iterable[str], revision: str | None, cache: str | None
    ) -> Files:
        return Files(model_folder(model, list(names), revision, cache))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every weight, by the name that it has in an unquantised checkpoint."""
        weights = {**self.source.dense_weights, **self.source.expert_weights}
        return {name: weight.shape for name, weight in weights.items()}

    @cached_property
    def _places(self) -> dict[int, list[dict[str, Place]]]:
        weights = self.source.expert_weights
        return Finder(self.family).places({name: weight.shape for name, weight in weights.items()})

    @property
    def layers(self) -> list[int]:
        return sorted(self._places)

    def spec_of(self, layer: int) -> MoeSpec:
        return self.family.spec_of(layer)._replace(experts=len(self._places[layer]))

    def check_convertible(self) -> None:
        """Reads headers alone."""
        if not self.layers:
            raise HybridMoEError(
                f"{self.name} has neither expert tensors nor {PACK_FILE}. Fetch the model again. "
                "If it is whole, its experts have names that are not known here: serve it without "
                "`--moe-backend hybrid`."
            )

    def reading_order(self, layers: Sequence[int]) -> Iterator[tuple[int, Sequence[int]]]:
        """Runs of one layer's experts, for a conversion. A bad dense tensor stops it at once."""
        for _ in self.checked_dense_tensors(list(self.source.dense_entries)):
            pass
        yield from ((layer, range(self.spec_of(layer).experts)) for layer in layers)

    def expert_files(self, layer: int, expert: int) -> frozenset[Path]:
        weights, places = self.source.expert_weights, self._places[layer][expert].values()
        return frozenset(file for place in places for file in weights[place.name].files)

    def _reader(self) -> Callable[[Place], Tensor]:
        """It decodes a tensor once, though gate and up may share it."""

        @cache
        def decode(name: str, expert: int | None) -> Tensor:
            return self.source.expert_weights[name].decode(expert)

        def read(place: Place) -> Tensor:
            values = decode(place.name, place.expert)
            return (values.T if place.transposed else values)[place.rows]

        return read

    def _biases(self, places: dict[str, Place]) -> Biases | None:
        if "down_bias" not in places:
            return None
        read = self._reader()
        up, down = read(places["up_bias"]), read(places["down_bias"])
        return Biases(read(places["gate_bias"]) if "gate" in places else up[:0], up, down)

    def expert(self, layer: int, expert: int) -> Expert[Tensor]:
        """In float32."""
        places, read = self._places[layer][expert], self._reader()
        up, down = read(places["up"]), read(places["down"])
        gate = read(places["gate"]) if "gate" in places else up[:0]
        return Expert(gate, up, down, self._biases(places))

    def _format_of(self, layer: int) -> FourBit:
        formats = set()
        for places in self._places[layer]:
            for place in (place for part, place in places.items() if "bias" not in part):
                weight = self.source.expert_weights[place.name]
                formats.add(weight.format())
                if weight.transposed != place.transposed:
                    raise Inexact("scales that are shared along the outputs")
        if len(formats) > 1:
            raise Inexact("experts of several types")
        return formats.pop()

    @cached_property
    def _exactness(self) -> tuple[dict[int, FourBit], str]:
        kept, reasons = {}, {}
        for layer in self.layers:
            try:
                kept[layer] = self._format_of(layer)
            except Inexact as error:
                reasons[layer] = str(error)
        reason = next(iter(reasons.values()), "")
        # Prediction layers only make drafts, and are often left unquantised.
        main, rounded = ([n for n in some if n < self.family.depth] for some in (kept, reasons))
        if not main or len(rounded) > len(main):
            if rounded and (kept or 4 in Quantisation.of(self.config).bits):
                logger.warning(
                    "%s has %s, so its 4-bit experts are rounded again", self.name, reason
                )
            return {}, reason
        if rounded:
            logger.warning(
                "%s has %s, so no recipe keeps layers %s exactly", self.name, reason, rounded
            )
        return kept, ""

    @property
    def kept_formats(self) -> dict[int, FourBit]:
        """By layer, where a pack can hold these very weights. Empty if most cannot be kept."""
        return self._exactness[0]

    @property
    def four_bit(self) -> FourBit | None:
        """The commonest of those, from the headers alone."""
        return mode(self.kept_formats.values()) if self.kept_formats else None

    @property
    def inexact(self) -> str:
        """Why there is no such format."""
        return self._exactness[1]

    def expert_codes(self, layer: int, expert: int) -> Expert[CodedMatrix]:
        """Only for a layer in `kept_formats`."""
        places = self._places[layer][expert]

        @cache
        def whole(name: str, index: int | None) -> CodedMatrix:
            return self.source.expert_weights[name].coded(index)

        def read(place: Place) -> CodedMatrix:
            return whole(place.name, place.expert).rows(place.rows)

        up, down = read(places["up"]), read(places["down"])
        gate = read(places["gate"]) if "gate" in places else up.rows(slice(0))
        return Expert(gate, up, down, self._biases(places))

    def dense_tensors(self, decoded: bool = False) -> Iterator[tuple[str, Tensor]]:
        """As vLLM loads them, or if `decoded` as an unquantised checkpoint would hold them.

        What needs no decoding is mapped, and not read until it is used.
        """
        if decoded:
            return self.source.decoded_dense_tensors()
        return self.source.dense_tensors(list(self.source.dense_entries))

    def checked_dense_tensors(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.source.dense_tensors(names):
            self.source.check_dense(name, tensor)
            yield name, tensor

    @cached_property
    def identity(self) -> str:
        """A digest of the start of every dense tensor. It outlives the removal of the experts."""
        digest = hashlib.sha256()
        for name in sorted(self.source.dense_entries):
            digest.update(name.encode())
            digest.update(self.source.dense_start(name, _SAMPLED_VALUES).numpy().tobytes())
        return digest.hexdigest()[:32]

    @property
    def dense_bytes(self) -> int:
        return sum(entry.size for entry in self.source.dense_entries.values())

    @property
    def stamp(self) -> str:
        """Changes whenever a weight may have. Finding it reads no expert."""
        marks: list[object] = [self.identity]
        specs = {layer: spec.activation_spec for layer, spec in sorted(self.family.specs.items())}
        if len(set(specs.values())) > 1:
            marks.append(specs)
        elif self.family.activation_spec != SWIGLU:
            marks.append(self.family.activation_spec)
        for shard in self.source.shards:
            file, status = shard.resolve(), shard.stat()
            # The hub's cache names a file by its digest.
            is_digest = re.fullmatch("[0-9a-f]{64}", file.name)
            marks.append(file.name if is_digest else (status.st_size, status.st_mtime_ns))
        # Cached packs are named by the digest of this very text.
        text = repr(marks).replace(ActivationSpec.__name__, "Mathematics")
        return hashlib.sha256(text.encode()).hexdigest()[:16]
