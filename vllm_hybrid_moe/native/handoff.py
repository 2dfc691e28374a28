"""The hand-offs as native host functions: cpu_ext/handoff.h."""

from collections.abc import Callable
from typing import Any

from vllm_hybrid_moe.native.channel import Channel
from vllm_hybrid_moe.native.library import cpu_ext


class FunctionHandoff:
    """`enqueue(function, address)` has the device make the call once its earlier work is done."""

    kind = "host function"

    def __init__(self, channel: Channel, enqueue: Callable[[Any, int], None]) -> None:
        self._channel, self._enqueue = channel, enqueue
        # Never changed or freed, since a captured graph passes their addresses on each replay.
        self._tickets: dict[tuple[int, int], Any] = {}

    def post(self, layer: int, tokens: int) -> None:
        if (layer, tokens) not in self._tickets:
            ticket = cpu_ext.Ticket(channel=self._channel, layer=layer, tokens=tokens)
            self._tickets[layer, tokens] = ticket
        self._enqueue(cpu_ext.HANDOFF_POST, cpu_ext.address_of(self._tickets[layer, tokens]))

    def wait(self) -> None:
        self._enqueue(cpu_ext.HANDOFF_WAIT, cpu_ext.address_of(self._channel))
