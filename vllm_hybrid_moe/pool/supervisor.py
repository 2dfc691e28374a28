"""Restarting a unit that has died or hangs.

A request stays in its mailbox until it is answered, and a unit changes none of its inputs. So the
device simply goes on waiting, and the next unit repeats the round. All this needs the GIL, which a
thread that waits for the device may hold: the native watchdog sets the last deadline.
"""

import logging
import time
from threading import Thread

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.channel import Status
from vllm_hybrid_moe.pool.member import DiedStarting, Member, UnitSpec

logger = logging.getLogger(__name__)

HANG_SECONDS = 8.0
LOOK_SECONDS = 0.1
# Without an answer in between. A round that crashes every unit must not be repeated for ever.
MAX_RESTARTS = 3
# An idle unit that has lived this long was started well, though it has answered nothing.
PROVEN_SECONDS = 10.0


def start(member: Member, spec: UnitSpec) -> None:
    """A member's first start."""
    for _ in range(MAX_RESTARTS):
        try:
            return member.start(spec)
        except DiedStarting:
            logger.warning("Restarting %s of the CPU pool. It died while starting.", member.name)
            member.fence()
            spec.channel.note_restart(spec.mailbox)
    member.start(spec)


class Supervisor(Thread):
    """Of a member that has started. When the channel ends, it fences the member and returns."""

    def __init__(self, member: Member, spec: UnitSpec) -> None:
        super().__init__(name=f"supervisor of {member.name}", daemon=True)
        self._member, self._spec = member, spec
        self._channel, self._mailbox = spec.channel, spec.mailbox

    def run(self) -> None:
        try:
            self._keep_serving()
        except HybridMoEError as error:
            logger.error("The CPU pool has lost %s for good. %s", self._member.name, error)
        finally:
            self._channel.end(Status.LOST)
            self._member.fence()

    def _keep_serving(self) -> None:
        restarts = 0
        while True:
            rounds, born = self._rounds(), time.monotonic()
            if not (fault := self._wait_for_fault()):
                return
            is_idle = not self._channel.is_asked(self._mailbox)
            if self._rounds() > rounds or (is_idle and time.monotonic() - born > PROVEN_SECONDS):
                restarts = 0
            restarts = self._restart(fault, restarts)

    def _restart(self, fault: str, restarts: int) -> int:
        """Returns the number of restarts in a row, with those that it made."""
        while restarts < MAX_RESTARTS and self._is_open():
            logger.warning("Restarting %s of the CPU pool. %s", self._member.name, fault)
            self._member.fence()
            self._channel.note_restart(self._mailbox)
            restarts += 1
            try:
                self._member.start(self._spec)
                return restarts
            except HybridMoEError as error:
                fault = str(error)
        if self._channel.status() == Status.CLOSED:
            return restarts
        raise HybridMoEError(fault)

    def _wait_for_fault(self) -> str | None:
        # The watchdog's count runs on through a restart, so that its deadline holds for them all.
        inherited = self._channel.silent_seconds(self._mailbox)
        while True:
            # In this order, since a unit also returns when the channel ends.
            is_alive, silent = self._member.is_alive(), self._channel.silent_seconds(self._mailbox)
            if not self._is_open():
                return None
            if not is_alive:
                return "It has died, perhaps killed for lack of memory."
            if silent < inherited:
                inherited = 0
            if silent - inherited >= HANG_SECONDS:
                return f"It has made no progress for {HANG_SECONDS:g} s."
            time.sleep(LOOK_SECONDS)

    def _is_open(self) -> bool:
        return self._channel.status() == Status.OPEN

    def _rounds(self) -> int:
        return self._channel.totals()[self._mailbox].rounds
