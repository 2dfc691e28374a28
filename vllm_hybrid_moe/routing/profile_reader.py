"""Reading a profile that people may have edited, or that may be anything else."""

import difflib
import json
import reprlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Required, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, FailFast, Field, TypeAdapter, WrapValidator
from typing_extensions import TypedDict

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.routing.tiers import LETTERS

# Enough for 100 layers of 768 experts. Parsing costs about 100 bytes of memory for each value.
MAX_BYTES, MAX_VALUES = 2**26, 2**19


def _must(claim: str, holds: Callable[[Any], bool]) -> AfterValidator:
    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(f"should {claim}")
        return value

    return AfterValidator(check)


def _once_each(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    if len(values := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it gives {reprlib.repr(key)} twice")
    return values


def _unquoted(value: Any) -> Any:
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _each_layer_once(table: Any, read: Callable[[Any], Any]) -> Any:
    if len(layers := read(table)) < len(table):
        raise ValueError("should give each layer once")
    return layers


def _is_tier_table(rows: tuple[str, ...]) -> bool:
    return bool(rows) and all(len(row) == len(rows) and not row.strip(LETTERS) for row in rows)


_T = TypeVar("_T")
# The product of four still fits a float32.
_IN_RANGE = Field(strict=True, allow_inf_nan=False, ge=0, le=1e9)
_Number = Annotated[float, _IN_RANGE, BeforeValidator(_unquoted)]
_Whole = Annotated[_Number, _must("be a whole number", float.is_integer), AfterValidator(int)]
_List = Annotated[tuple[_T, ...], FailFast()]
_ByLayer = Annotated[dict[_Whole, _T], FailFast(), WrapValidator(_each_layer_once)]
_Ascending = Annotated[_List[_Number], _must("ascend", lambda row: list(row) == sorted(row))]
_Tiers = Annotated[_List[str], _must(f"be a square of the letters {LETTERS}", _is_tier_table)]


class _Version(TypedDict):
    format: Annotated[_Whole, _must("be 1 or more", bool)]


class _Level(TypedDict):
    read_bits: _Number
    kl: _Number


class _Levels(TypedDict):
    best: _Level
    balanced: _Level
    fast: _Level


class _Fields(TypedDict, total=False):
    pack: Required[Annotated[str, AfterValidator(lambda text: text.strip().lower()[:64])]]
    theta: Required[_Number]
    alpha: Required[_Number]
    beta: Required[_ByLayer[_Number]]
    omega: _Number
    block_factors: _ByLayer[_Ascending]
    precision_weights: _ByLayer[_List[_Number]]
    width_weights: _ByLayer[_List[_Number]]
    frequencies: _ByLayer[Annotated[_List[_Number], _must("have a value above 0", any)]]
    drift_limit: Annotated[_Number, _must("be from 0 to 1", lambda limit: limit <= 1)]
    tiers: _ByLayer[_Tiers]
    note: str
    price: _Number
    levels: _Levels
    levels_for: str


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
    if not isinstance(values, dict):
        raise ValueError("it is not an object")
    return _once_each([(key.strip().lower(), value) for key, value in values.items()])


def _validate(kind: type, values: dict[str, Any]) -> Any:
    try:
        return TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
    name, *places = (str(part)[:20] for part in fault["loc"] if part != "[key]")
    where = name + "".join(f"[{place}]" for place in places)
    if fault["type"] == "missing":
        raise ValueError(f"it lacks {where}")
    claim = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    claim = claim.replace("valid tuple", "list").replace("a valid dictionary", "an object")
    raise ValueError(f"in {where}, {reprlib.repr(fault['input'])} {claim}")


def read_fields(path: Path, newest_format: int) -> dict[str, Any]:
    """The arguments of a Profile."""
    try:
        values, known = _parse(path), _Fields.__annotations__
        if (version := _validate(_Version, values)["format"]) > newest_format:
            raise HybridMoEError(
                f"The profile {path} has format {version}, and this release reads format "
                f"{newest_format}. Upgrade vllm-hybrid-moe, or run `hybrid-moe tune` again."
            )
        if unknown := values.keys() - {"format", *known}:
            close = difflib.get_close_matches(min(unknown)[:64], known, n=1)
            hint = f" (did you mean {close[0]}?)" if close else ""
            raise ValueError(f"it has the unknown key {reprlib.repr(min(unknown))}{hint}")
        return _validate(_Fields, values)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise HybridMoEError(
            f"Cannot read the profile {path}: {cause}. `hybrid-moe tune` makes a new one."
        ) from None
