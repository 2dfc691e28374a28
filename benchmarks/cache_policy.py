"""The cache's hit rate on a model's own routing, beside LRU, the best static set and Belady's.

Each text is a topic: its start is one prefill step, and its other tokens are decode steps. The
cache is simulated, with the delays that it has under vLLM's asynchronous scheduling.
"""

import argparse
from pathlib import Path

import numpy as np

from vllm_hybrid_moe.bench.report import table
from vllm_hybrid_moe.capacity.trace import Trace
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.routing.admission import RecentUse, first_residents

SHARES = (0.05, 0.1, 0.25, 0.5)
PROMPT_TOKENS, DECODED_TOKENS = 128, 512
# The worker learns of a step's routing while it queues the step after next.
STEPS_UNSEEN = 2


def record(model, texts):
    """Each step's uses [steps, layers, experts], and which steps decode."""
    checkpoint = Checkpoint(model)
    steps = []
    for text in texts:
        trace = Trace.record(
            checkpoint, Settings(), text.read_text(), PROMPT_TOKENS + DECODED_TOKENS
        )
        uses = np.eye(checkpoint.family.experts, dtype=int)[trace.experts].sum(2)
        steps += [uses[:PROMPT_TOKENS].sum(0), *uses[PROMPT_TOKENS:]]
    return np.array(steps), checkpoint.family.top_k


def best_of(merit, count):
    """A mask of the `count` best in each row."""
    return (-merit).argsort(-1, kind="stable").argsort(-1) < count


# Each policy yields what is resident during each step, and the copies made for it.


def delayed(steps, resident, note, swaps):
    """A swap takes a step to gather, and its slot is empty for the step in which it is copied."""
    gathered = copied = None
    for number in range(len(steps)):
        if number >= STEPS_UNSEEN:
            note(steps[number - STEPS_UNSEEN])
        copies = 0
        if copied is not None:
            resident.flat[copied], copies, copied = True, len(copied), None
        elif gathered is not None:
            (copied, outgoing), gathered = gathered, None
            resident.flat[outgoing] = False
        if copied is None and len((wanted := swaps(resident))[0]):
            gathered = wanted
        yield resident, copies


def at_start(steps, slots):
    resident = np.zeros(steps[0].shape, bool)
    resident.flat[first_residents(np.ones(resident.shape, int), slots)] = True
    return resident


def ours(steps, slots, top_k):
    recent = RecentUse(np.ones(steps[0].shape, int), top_k)
    return delayed(steps, at_start(steps, slots), recent.note, recent.swaps)


class Lru:
    """For each layer: one list for all would evict a layer's experts just before their turn."""

    def __init__(self, resident):
        self.last, self.now, self.room = np.zeros(resident.shape), 0, resident.sum(1)[:, None]

    def note(self, uses):
        self.now += 1
        # Within a prefill, the most used counts as the latest.
        self.last = np.where(uses > 0, self.now + uses / uses.max() / 2, self.last)

    def wanted(self, resident):
        return best_of(self.last + resident * 1e-6, self.room)

    def swaps(self, resident):
        wanted = self.wanted(resident)
        return np.flatnonzero(wanted & ~resident), np.flatnonzero(resident & ~wanted)


def lru(steps, slots, _):
    policy = Lru(resident := at_start(steps, slots))
    return delayed(steps, resident, policy.note, policy.swaps)


def instant_lru(steps, slots, _):
    """Its copies take no time, which no cache that keeps them off the critical path can match."""
    policy, copies = Lru(resident := at_start(steps, slots)), 0
    for uses in steps:
        yield resident, copies
        policy.note(uses)
        before, resident = resident, policy.wanted(resident)
        copies = (resident & ~before).sum()


def best_static(steps, slots, top_k):
    decoded = steps[steps[:, 0].sum(1) == top_k].sum(0)
    return [(best_of(decoded.ravel(), slots).reshape(decoded.shape), 0)] * len(steps)


def belady(steps, slots, top_k):
    """Knows the future, and keeps what is needed soonest, of what it has or has just missed."""
    needed = (steps > 0) & (steps[:, :1].sum(2, keepdims=True) == top_k)
    turn = np.arange(steps[:, :, 0].size).reshape(len(steps), -1, 1)
    upcoming = np.minimum.accumulate(np.where(needed, turn, np.inf)[::-1])[::-1]
    upcoming = np.concatenate([upcoming[1:], np.full_like(upcoming[:1], np.inf)])
    resident = at_start(steps, slots)
    due = np.minimum(np.where(needed[0], turn[0], np.inf), upcoming[0])
    for uses, later in zip(steps, upcoming, strict=True):
        seen, copies = np.zeros_like(resident), 0
        for layer, used in enumerate(uses > 0):
            seen[layer], due[layer] = resident[layer], later[layer]
            resident[layer] |= used
            held = np.flatnonzero(resident)
            resident.flat[held[due.flat[held].argsort(kind="stable")[slots:]]] = False
            copies += (resident[layer] & ~seen[layer]).sum()
        yield seen, copies


def rows(steps, top_k):
    decodes = steps[:, 0].sum(1) == top_k
    for policy in (ours, lru, instant_lru, best_static, belady):
        row = {"policy": policy.__name__}
        for share in SHARES:
            states = zip(steps, policy(steps, int(share * steps[0].size), top_k), strict=True)
            hits, copies = np.array([(uses[held].sum(), n) for uses, (held, n) in states]).T
            row[f"hits {share:.0%}"] = float(hits[decodes].sum() / steps[decodes].sum())
            row[f"copies {share:.0%}"] = int(copies.sum())
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    args = parser.parse_args()
    print(table(list(rows(*record(args.model, args.texts)))))
