"""The settings that users pass as `additional_config={"hybrid_moe": {...}}`."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import BASE_BITS, MAX_DEPTH, PLANE_BITS, RESIDUAL_BITS
from vllm_hybrid_moe.machine import usable_cores
from vllm_hybrid_moe.paths import expanded

SECTION = "hybrid_moe"
# Among a request's extra arguments.
LEVEL_KEY = f"{SECTION}_quality"
# Far above any real use.
MAX_THREADS, MAX_UNITS, MAX_COUNT, MAX_BYTES = 4096, 256, 10**9, 2**60


class Recipe(NamedTuple):
    base: int
    residual: int

    def __str__(self) -> str:
        return f"{self.base}+{self.residual}"


class RowRecipe(NamedTuple):
    """The trellis, at so many bits a weight on average, scales aside."""

    bits: float

    def __str__(self) -> str:
        return f"{self.bits:g}bit"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not PLANE_BITS <= (bits := parse_size(text, {"bit": 1})) <= PLANE_BITS * MAX_DEPTH:
            raise ValueError(text)
        return cls(bits)


# Each keeps a 4-bit source's own weights: in rows, and in tiles.
EXACT, SOURCE = "exact", "source"


@dataclass(frozen=True)
class Budget:
    """A size in bytes, or a share of the weights that it is a budget for."""

    size: int = 0
    share: float = 0.0

    def of(self, whole: int) -> int:
        return self.size + round(self.share * whole)


def _recipe(text: str) -> Recipe | RowRecipe | str:
    from vllm_hybrid_moe.formats import named_recipes  # which needs torch

    if text in named_recipes():
        return text
    if text.endswith("bit"):
        return RowRecipe.parse(text)
    base, residual = map(int, text.split("+"))
    if base not in BASE_BITS or residual not in RESIDUAL_BITS:
        raise ValueError(text)
    return Recipe(base, residual)


def prefixed(step: int, *endings: str) -> dict[str, int]:
    """The units k, m, g and t, with each ending."""
    return {prefix + end: step**n for n, prefix in enumerate("kmgt", 1) for end in endings}


def parse_size(text: str, units: Mapping[str, int]) -> float:
    """pydantic's ByteSize would read 12G as 12 GB, and ignore whatever follows a unit."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(.*)", text)
    if not match or match[2] not in units:
        raise ValueError(text)
    return float(match[1]) * units[match[2]]


def _budget(text: str) -> Budget:
    if text.endswith("%") and (percent := parse_size(text, {"%": 1})) <= 100:
        return Budget(share=percent / 100)
    size = parse_size(text, {"": 1, "b": 1} | prefixed(1000, "b") | prefixed(1024, "", "i", "ib"))
    # A bare 12 or 0.5 surely means gigabytes or a share, but which is a guess.
    if size > MAX_BYTES or (0 < size < 2**20 and not text[-1].isalpha()):
        raise ValueError(text)
    return Budget(size=round(size))


def _file(text: str) -> Path:
    path = expanded(text).absolute()
    if text in ("None", "True", "False") or path.is_dir() or not path.parent.is_dir():
        raise ValueError(text)
    return path


@dataclass(frozen=True)
class _Form:
    """How a value is written. It imports pydantic late, since the core must run without it."""

    parse: Callable[[str], Any]
    advice: str

    def __get_pydantic_core_schema__(self, *_: Any) -> Any:
        from pydantic_core import core_schema

        schema = core_schema.no_info_plain_validator_function(self.parse)
        return core_schema.custom_error_schema(schema, "form", custom_error_message=self.advice)


def _advice(fault: Mapping[str, Any]) -> str:
    if fault["type"] == "literal_error":
        return fault["ctx"]["expected"].replace("'", '"')
    return "true or false" if fault["type"] == "bool_parsing" else fault["msg"]


def _between(least: int, most: int, what: str = "a whole number") -> _Form:
    def parse(text: str) -> int:
        if not least <= int(text) <= most:
            raise ValueError(text)
        return int(text)

    return _Form(parse, f"{what} from {least} to {most:,}")


_Tokens = Annotated[int, _between(1, MAX_COUNT, "a number of tokens")]
_Recipe = Annotated[
    Recipe | RowRecipe | str,
    _Form(
        _recipe,
        '"paper", a size from "2bit" to "6bit", or base bits (2 to 4) plus residual bits '
        '(0 to 3), such as "3+2"',
    ),
]
_Size = Annotated[Budget, _Form(_budget, 'a size with its unit, such as "12GiB" or "25%", or 0')]
_File = Annotated[Path, _Form(_file, "the path of a file in a folder that exists")]


@dataclass(frozen=True)
class Settings:
    """docs/reference.md explains each."""

    critical: Literal["auto", "all"] | Annotated[int, _between(0, MAX_COUNT)] = "auto"
    width: Literal["auto", "full", "tiers"] = "auto"
    recipe: Literal["auto", "exact", "source"] | _Recipe = "auto"
    device_budget: Literal["auto"] | _Size = "auto"
    host_budget: Literal["auto"] | _Size = "auto"
    stream_from: Literal["auto", "never"] | _Tokens = "auto"
    pool: Literal["auto", "ray", "local"] = "auto"
    units: Literal["auto"] | Annotated[int, _between(1, MAX_UNITS)] = "auto"
    threads: Literal["auto"] | Annotated[int, _between(1, MAX_THREADS)] = "auto"
    dense: Literal["auto", "source"] = "auto"
    remote_units: Annotated[int, _between(0, MAX_UNITS)] = 0
    routing_file: _File | None = None
    trace_file: _File | None = None
    token_averaged: bool = False
    quality: Literal["balanced", "best", "fast"] = "balanced"

    @classmethod
    def parse(cls, values: Any) -> Self:
        from pydantic import TypeAdapter, ValidationError

        if not isinstance(values, Mapping):
            raise HybridMoEError(
                f'The {SECTION} settings are {values!r}. Give an object, such as {{"threads": 8}}.'
            )
        given = {str(key).strip().lower().replace("-", "_"): value for key, value in values.items()}
        names = cls.__annotations__
        if unknown := [key for key in given if key not in names]:
            close = difflib.get_close_matches(unknown[0], names, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Use any of {', '.join(names)}."
            raise HybridMoEError(f"There is no {SECTION} setting {unknown[0]!r}. {hint}")
        # As text, so that quotes do not matter, and True is no count.
        texts = {key: str(value).strip() for key, value in given.items()}
        texts |= {key: text.lower() for key, text in texts.items() if not key.endswith("_file")}
        try:
            return TypeAdapter(cls).validate_python(texts)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            faults = (fault for fault in error.errors() if fault["loc"][0] == key)
            forms = " or ".join(map(_advice, faults))
            raise HybridMoEError(
                f"The {SECTION} setting {key!r} cannot be {given[key]!r}. Use {forms}."
            ) from None

    @classmethod
    def from_additional_config(cls, config: Any) -> Self:
        """Other keys belong to other plugins, unless they look like a slip of the pen."""
        if not isinstance(config, Mapping):
            return cls()
        for key in config.keys() - {SECTION}:
            is_misspelt = difflib.get_close_matches(str(key).lower(), [SECTION], cutoff=0.7)
            if is_misspelt or key in cls.__annotations__:
                raise HybridMoEError(
                    f"The additional config has the key {key!r}, which would be ignored. Settings "
                    f'go under "{SECTION}", as in {{"{SECTION}": {{"threads": 8}}}}.'
                )
        return cls.parse(config.get(SECTION, {}))

    def thread_count(self) -> int:
        return usable_cores() if self.threads == "auto" else self.threads
