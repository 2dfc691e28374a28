"""The settings that users pass as `additional_config={"hybrid_moe": {...}}`."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import BASE_BITS, RESIDUAL_BITS
from vllm_hybrid_moe.machine import usable_cores
from vllm_hybrid_moe.paths import expanded

SECTION = "hybrid_moe"


class Recipe(NamedTuple):
    base: int
    residual: int

    def __str__(self) -> str:
        return f"{self.base}+{self.residual}"


@dataclass(frozen=True)
class Budget:
    """A size in bytes, or a share of the weights that it is a budget for."""

    size: int = 0
    share: float = 0.0

    def of(self, whole: int) -> int:
        return self.size + round(self.share * whole)


def _count(text: str, least: int = 1) -> int:
    if int(text) < least:
        raise ValueError(text)
    return int(text)


def _recipe(text: str) -> Recipe:
    base, residual = map(int, text.split("+"))
    if base not in BASE_BITS or residual not in RESIDUAL_BITS:
        raise ValueError(text)
    return Recipe(base, residual)


def _budget(text: str) -> Budget:
    match = re.fullmatch(r"(\d+\.?\d*) *(?:(%)|([kmgt])(b|ib|i)?|(b))?", text)
    if not match:
        raise ValueError(text)
    digits, percent, prefix, suffix, plain_bytes = match.groups()
    number = float(digits)
    if percent and number <= 100:
        return Budget(share=number / 100)
    if prefix:
        unit = 1000 if suffix == "b" else 1024
        return Budget(size=round(number * unit ** ("kmgt".index(prefix) + 1)))
    # A bare 12 or 0.5 surely means gigabytes or a share, but which is a guess.
    if percent or (not plain_bytes and 0 < number < 2**20):
        raise ValueError(text)
    return Budget(size=round(number))


def _file(text: str) -> Path:
    path = expanded(text).absolute()
    if text in ("None", "True", "False") or path.is_dir() or not path.parent.is_dir():
        raise ValueError(text)
    return path


class _Syntax(NamedTuple):
    words: tuple[str, ...]
    parse: Callable[[str], Any] | None = None
    otherwise: str = ""


_BUDGET = _Syntax(("auto",), _budget, 'a size with its unit, such as "12GiB" or "25%", or 0')
_COUNT = _Syntax(("auto",), _count, "a whole number from 1")
_FILE = _Syntax((), _file, "the path of a file in a folder that exists")
_SYNTAX = {
    "critical": _Syntax(("auto", "all"), lambda text: _count(text, 0), "a whole number from 0"),
    "width": _Syntax(("auto", "full", "tiers")),
    "recipe": _Syntax(
        ("auto", "source", "paper"),
        _recipe,
        'base bits (2 to 4) plus residual bits (0 to 3), such as "3+2"',
    ),
    "device_budget": _BUDGET,
    "host_budget": _BUDGET,
    "stream_from": _Syntax(("auto", "never"), _count, "a number of tokens"),
    "pool": _Syntax(("auto", "ray", "local")),
    "units": _COUNT,
    "threads": _COUNT,
    "dense": _Syntax(("auto", "source")),
    "remote_units": _Syntax((), lambda text: _count(text, 0), "a whole number from 0"),
    "routing_file": _FILE,
    "trace_file": _FILE,
}


def _parse_value(key: str, value: Any) -> Any:
    if key not in _SYNTAX:
        close = difflib.get_close_matches(key, _SYNTAX, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Use any of {', '.join(_SYNTAX)}."
        raise HybridMoEError(f"There is no {SECTION} setting {key!r}. {hint}")
    words, parse, otherwise = _SYNTAX[key]
    text = str(value).strip()
    if parse is not _file:
        text = text.lower()
    if text in words:
        return text
    try:
        if parse:
            return parse(text)
    except ValueError:
        pass
    choices = " or ".join(filter(None, [*(f'"{word}"' for word in words), otherwise]))
    raise HybridMoEError(f"The {SECTION} setting {key!r} cannot be {value!r}. Use {choices}.")


@dataclass(frozen=True)
class Settings:
    """docs/settings.md explains each."""

    critical: Literal["auto", "all"] | int = "auto"
    width: Literal["auto", "full", "tiers"] = "auto"
    recipe: Literal["auto", "source", "paper"] | Recipe = "auto"
    device_budget: Literal["auto"] | Budget = "auto"
    host_budget: Literal["auto"] | Budget = "auto"
    stream_from: Literal["auto", "never"] | int = "auto"
    pool: Literal["auto", "ray", "local"] = "auto"
    units: Literal["auto"] | int = "auto"
    threads: Literal["auto"] | int = "auto"
    dense: Literal["auto", "source"] = "auto"
    remote_units: int = 0
    routing_file: Path | None = None
    trace_file: Path | None = None

    @classmethod
    def parse(cls, values: Any) -> Self:
        if not isinstance(values, Mapping):
            raise HybridMoEError(
                f'The {SECTION} settings are {values!r}. Give an object, such as {{"critical": 2}}.'
            )
        tidy = {str(key).strip().lower().replace("-", "_"): value for key, value in values.items()}
        return cls(**{key: _parse_value(key, value) for key, value in tidy.items()})

    @classmethod
    def from_additional_config(cls, config: Any) -> Self:
        """Other keys belong to other plugins, unless they look like a slip of the pen."""
        if not isinstance(config, Mapping):
            return cls()
        for key in config.keys() - {SECTION}:
            if key in _SYNTAX or difflib.get_close_matches(str(key).lower(), [SECTION], cutoff=0.7):
                raise HybridMoEError(
                    f"The additional config has the key {key!r}, which would be ignored. Settings "
                    f'go under "{SECTION}", as in {{"{SECTION}": {{"critical": 2}}}}.'
                )
        return cls.parse(config.get(SECTION, {}))

    def thread_count(self) -> int:
        return usable_cores() if self.threads == "auto" else self.threads
