"""The messages between a relay and its unit. Each is one frame: a header, then plain arrays."""

import struct
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from vllm_hybrid_moe.layout import GROUP, Work
from vllm_hybrid_moe.native.channel import Channel, ChannelShape
from vllm_hybrid_moe.native.tables import LayerTable

# Kind, serial number, and two numbers whose meaning depends on the kind.
HEADER = struct.Struct("<IIQQ")
PIECE_BYTES = 4 * 2**20


class Kind(IntEnum):
    WEIGHTS = 1  # the bytes sent before, 0; the next piece of the unit's shard
    ROUND = 2  # layer, tokens; x and the plan
    PING = 3
    DONE = 4  # if it answers a round: its unread bytes, 0; y
    WORKING = 5
    REFUSED = 6  # 0, 0; the reason


class Message(NamedTuple):
    kind: Kind
    serial: int = 0
    place: int = 0
    tokens: int = 0
    body: memoryview = memoryview(b"")


class MalformedError(ValueError):
    """A message that breaks the protocol."""


def encode(message: Message, *arrays: np.ndarray) -> bytes:
    return b"".join((HEADER.pack(*message[:4]), message.body, *(a.data for a in arrays)))


def decode(frame: memoryview) -> Message:
    if len(frame) < HEADER.size:
        raise MalformedError(f"{len(frame)} bytes are less than a header")
    kind, serial, place, tokens = HEADER.unpack_from(frame)
    if not Kind.WEIGHTS <= kind <= Kind.REFUSED:
        raise MalformedError(f"there is no message of kind {kind}")
    return Message(Kind(kind), serial, place, tokens, frame[HEADER.size :])


def largest_message(shape: ChannelShape) -> int:
    token_bytes = 4 * shape.groups * GROUP + 17 * shape.top_k
    return HEADER.size + max(PIECE_BYTES, shape.max_num_tokens * token_bytes)


def round_body(channel: Channel, tokens: int) -> list[np.ndarray]:
    *arrays, work = channel.inputs(tokens)
    # The unit has the base too, and computes it sooner than the device's result could travel.
    return [*arrays, np.minimum(work, np.uint8(Work.FULL))]


def fill(arrays: list[np.ndarray], body: memoryview) -> None:
    if len(body) != (expected := sum(array.nbytes for array in arrays)):
        raise MalformedError(f"{len(body)} bytes came in place of {expected}")
    for array in arrays:
        array.data.cast("B")[:], body = body[: array.nbytes], body[array.nbytes :]


def load_round(channel: Channel, message: Message, tables: Mapping[int, LayerTable]) -> None:
    """Refuses all that would stop the unit for good."""
    layer, tokens = message.place, message.tokens
    if message.kind != Kind.ROUND:
        raise MalformedError(f"{message.kind.name} came in place of a round")
    if layer not in tables or not 0 < tokens <= channel.shape.max_num_tokens:
        raise MalformedError(f"this unit cannot run {tokens} tokens of layer {layer}")
    arrays = channel.inputs(tokens)
    fill(arrays, message.body)
    _, experts, _, blocks, prices, work = arrays
    expert_count, block_count = len(tables[layer].experts), tables[layer].blocks
    is_outside = (experts.view(np.uint32) >= expert_count) | (blocks.view(np.uint32) > block_count)
    if tables[layer].output_scale is None:
        is_outside |= prices > 0
    if work.max() > Work.FULL or work[is_outside].any():
        raise MalformedError(f"layer {layer} lacks an expert, width, price or work of the plan")
