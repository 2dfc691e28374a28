"""A trace of steps and of the pool's rounds, in the JSON that Perfetto opens."""

import json
import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.channel import Channel

logger = logging.getLogger(__name__)

WRITE_SECONDS = 0.25
MAX_BYTES = 256 * 2**20
STEPS, DEVICE, FIRST_UNIT = 1, 2, 3
_START = '[\n{"ph": '


def clear_trace(path: Path) -> None:
    """Before any tracer starts. It deletes nothing but an earlier trace."""
    try:
        with path.open("a+", errors="replace") as file:
            file.seek(0)
            if not _START.startswith(file.read(len(_START))):
                raise HybridMoEError(f"{path} is not a trace. Give `trace_file` another path.")
        path.unlink()
    except OSError as error:
        raise HybridMoEError(
            f"Cannot write the trace {path}: {error.strerror}. Give `trace_file` another path."
        ) from None


class Tracer:
    """Workers may share a file: each appends whole lines, and the format needs no ending."""

    def __init__(self, path: Path, channel: Channel, worker: int) -> None:
        self._path, self._channel, self._process = path, channel, worker + 1
        with suppress(FileExistsError), path.open("x") as file:
            file.write("[\n")
        self._next_rounds = [totals.rounds for totals in channel.totals()]
        tracks = "steps", "device", *(f"unit {n}" for n in range(channel.shape.units))
        self._names = [
            self._event("M", "process_name", STEPS, args={"name": f"worker {worker}"}),
            *(
                self._event("M", "thread_name", track, args={"name": name})
                for track, name in enumerate(tracks, STEPS)
            ),
        ]
        self._steps: deque[dict[str, Any]] = deque(maxlen=10_000)
        self._closed = Event()
        self._thread = Thread(target=self._write, name="tracer", daemon=True)
        self._thread.start()

    @contextmanager
    def step(self, tokens: int) -> Iterator[None]:
        start = time.monotonic_ns()
        yield
        self._steps.append(self._span("step", STEPS, start, time.monotonic_ns(), tokens))

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _event(self, kind: str, name: str, track: int, **rest: Any) -> dict[str, Any]:
        return {"ph": kind, "name": name, "pid": self._process, "tid": track, **rest}

    def _span(self, name: str, track: int, start: int, end: int, tokens: int) -> dict[str, Any]:
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        return self._event("X", name, track, args={"tokens": tokens}, **times)

    def _rounds(self, unit: int) -> Iterator[dict[str, Any]]:
        rounds = self._channel.recent_rounds(unit, self._next_rounds[unit])
        for number, tokens, layer, posted, started, ended, collected in rounds.tolist():
            self._next_rounds[unit] = number + 1
            yield self._span(f"layer {layer}", FIRST_UNIT + unit, started, ended, tokens)
            # A GPU that signals by itself leaves no times.
            if unit == self._channel.shape.units - 1 and 0 < posted < collected:
                yield self._span(f"layer {layer} with the pool", DEVICE, posted, collected, tokens)

    def _write(self) -> None:
        size, is_last = 0, False
        while not is_last and size < MAX_BYTES:
            is_last = self._closed.wait(WRITE_SECONDS)
            events = [self._steps.popleft() for _ in range(len(self._steps))]
            events += (e for unit in range(len(self._next_rounds)) for e in self._rounds(unit))
            if not events:
                continue
            text = "".join(json.dumps(event) + ",\n" for event in self._names + events)
            self._names = []
            try:
                with self._path.open("ab", buffering=0) as file:
                    file.write(text.encode())
                    size = file.tell()
            except OSError as error:
                return logger.warning("The trace %s ends here: %s.", self._path, error.strerror)
        if not is_last:
            logger.warning("The trace %s has reached %d MB, and ends.", self._path, size // 10**6)
