"""Streams that run late and out of step. They have no threads: calls of the driver move them."""

import random
import time
from collections import deque
from typing import NamedTuple

from support.stand_in.memory import Fault

# A stream's pace is its chance of taking one more step whenever it might.
PACES = (0, 0, 0.5, 1)
CHANGE_OF_PACE = 0.02
PATIENCE_SECONDS = 60


class Stream:
    def __init__(self):
        # Events to wait for, and functions. One that returns False is held up, and is run again.
        self.queue, self.done, self.pace = deque(), 0, 0
        self.captured = None


class Event(NamedTuple):
    stream: Stream
    position: int

    @classmethod
    def after(cls, stream):
        return cls(stream, stream.done + len(stream.queue))

    @property
    def passed(self):
        return self.stream.done >= self.position


class Scheduler:
    def __init__(self):
        self.default = Stream()
        self.streams = [self.default]
        self.restart(0)

    def restart(self, seed, paces=None):
        """With `paces`, the default stream keeps the first and every other the second."""
        self._random, self._paces = random.Random(seed), paces
        for stream in self.streams:
            stream.done += len(stream.queue)
            stream.queue.clear()
            stream.pace, stream.captured = 0, None

    def enqueue(self, stream, work):
        if stream.captured is not None:
            stream.captured.append(work)
            return
        stream.queue.append(work)
        self.drift()

    def drift(self):
        for stream in [stream for stream in self.streams if stream.queue]:
            if self._paces:
                stream.pace = self._paces[stream is not self.default]
            elif self._random.random() < CHANGE_OF_PACE or not stream.done:
                stream.pace = self._random.choice(PACES)
            while stream.queue and self._random.random() < stream.pace and self._step(stream):
                pass

    def reach(self, event):
        """Only what the event depends on must run. Other streams keep their pace."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not event.passed:
            if self._step(event.stream):
                deadline = time.monotonic() + PATIENCE_SECONDS
            elif isinstance(awaited := event.stream.queue[0], Event):
                self.reach(awaited)
            elif time.monotonic() > deadline:
                raise Fault("a stream waits for a word that nothing writes")
            else:
                time.sleep(1e-4)
            self.drift()

    def _step(self, stream):
        work = stream.queue[0]
        if (work.passed if isinstance(work, Event) else work()) is False:
            return False
        stream.queue.popleft()
        stream.done += 1
        return True
