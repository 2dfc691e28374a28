"""Reading a profile that people may have edited, or that may be anything else."""

import difflib
import json
import reprlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.routing.tiers import LETTERS

FORMAT_VERSION = 1
# Enough for 100 layers of 768 experts. Parsing costs about 100 bytes of memory for each value.
MAX_BYTES, MAX_VALUES = 2**26, 2**19
# The product of four still fits a float32.
LARGEST_NUMBER = 1e9

_shown = reprlib.repr
# Takes a value and its name, and raises ValueError.
Reader = Callable[[Any, str], Any]


def _number(value: Any, name: str, most: float = LARGEST_NUMBER) -> float:
    try:
        if not isinstance(value, bool) and 0 <= (number := float(value)) <= most:
            return number
    except (TypeError, ValueError):
        pass
    raise ValueError(f"in {name}, {_shown(value)} is not a number from 0 to {most:g}")


def _whole(value: Any, name: str) -> int:
    if not (number := _number(value, name)).is_integer():
        raise ValueError(f"in {name}, {_shown(value)} is not a whole number")
    return int(number)


def _typed(kind: type, words: str, value: Any, name: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{name} is {_shown(value)}, and not {words}")
    return value


_text = partial(_typed, str, "text")
_list = partial(_typed, list, "a list")
_object = partial(_typed, dict, "an object")


def _fingerprint(value: Any, name: str) -> str:
    return _text(value, name).strip().lower()[:64]


def _numbers(value: Any, name: str) -> tuple[float, ...]:
    return tuple(_number(item, name) for item in _list(value, name))


def _ascending(value: Any, name: str) -> tuple[float, ...]:
    if list(numbers := _numbers(value, name)) != sorted(numbers):
        raise ValueError(f"{name} does not ascend")
    return numbers


def _frequencies(value: Any, name: str) -> tuple[float, ...]:
    if not any(numbers := _numbers(value, name)):
        raise ValueError(f"{name} has nothing above 0")
    return numbers


def _tier_rows(value: Any, name: str) -> tuple[str, ...]:
    rows = tuple(_text(row, f"a row of {name}") for row in _list(value, name))
    if not rows or any(len(row) != len(rows) or row.strip(LETTERS) for row in rows):
        raise ValueError(f"{name} is not a square of the letters {', '.join(LETTERS)}")
    return rows


def _by_layer(read: Reader, value: Any, name: str) -> dict[int, Any]:
    items = ((_whole(key, f"the layers of {name}"), v) for key, v in _object(value, name).items())
    return _once_each([(layer, read(item, f"{name}[{layer}]")) for layer, item in items])


def _once_each(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"it gives {_shown(key)} twice")
        values[key] = value
    return values


_REQUIRED: dict[str, Reader] = {
    "pack": _fingerprint,
    "theta": _number,
    "alpha": _number,
    "beta": partial(_by_layer, _number),
}
_READERS: dict[str, Reader] = _REQUIRED | {
    "omega": _number,
    "block_factors": partial(_by_layer, _ascending),
    "precision_weights": partial(_by_layer, _numbers),
    "width_weights": partial(_by_layer, _numbers),
    "frequencies": partial(_by_layer, _frequencies),
    "drift_limit": partial(_number, most=1),
    "tiers": partial(_by_layer, _tier_rows),
    "note": _text,
}


def _parse(path: Path) -> dict[str, Any]:
    if path.exists() and not path.is_file():
        raise ValueError("it is not a plain file")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    data = path.read_bytes()
    if sum(map(data.count, b",[{")) > MAX_VALUES:
        raise ValueError(f"it has more than {MAX_VALUES:,} values")
    try:
        # Given bytes, this finds the encoding and drops a byte order mark.
        values = json.loads(data, parse_int=float, object_pairs_hook=_once_each)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    return _once_each([(key.strip().lower(), v) for key, v in _object(values, "it").items()])


def read_fields(path: Path) -> dict[str, Any]:
    """The arguments of a Profile."""
    try:
        values = _parse(path)
        if "format" not in values:
            raise ValueError("it lacks format")
        if (version := _whole(values.pop("format"), "format")) > FORMAT_VERSION:
            raise HybridMoEError(
                f"The profile {path} has format {version}, and this release reads format "
                f"{FORMAT_VERSION}. Upgrade vllm-hybrid-moe, or run `hybrid-moe tune` again."
            )
        if not version:
            raise ValueError("there is no format 0")
        if unknown := values.keys() - _READERS.keys():
            close = difflib.get_close_matches(min(unknown)[:64], _READERS, n=1)
            hint = f" (did you mean {close[0]}?)" if close else ""
            raise ValueError(f"it has the unknown key {_shown(min(unknown))}{hint}")
        if missing := _REQUIRED.keys() - values.keys():
            raise ValueError(f"it lacks {min(missing)}")
        return {name: _READERS[name](value, name) for name, value in values.items()}
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise HybridMoEError(
            f"Cannot read the profile {path}: {cause}. `hybrid-moe tune` makes a new one."
        ) from None
