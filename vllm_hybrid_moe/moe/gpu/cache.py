"""What the device holds of the experts, and its replacement between steps."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.gpu.interface import Device
from vllm_hybrid_moe.moe.gpu.link import STAGING_BYTES, Link
from vllm_hybrid_moe.moe.gpu.slots import ABSENT, Copy, SlotLayout
from vllm_hybrid_moe.pack.layer import by_layer
from vllm_hybrid_moe.routing.admission import RecentUse, Tiers
from vllm_hybrid_moe.routing.cache_policy import CachePolicy, likeliest


class ExpertCache:
    """Arrays are [tier or slot, row, expert], with a row for each layer. An entry is a flat index.
    A layer with fewer experts than another ends its row with entries of no size.

    Kernels find a slot through a table of addresses on the device. It changes only in the main
    stream's order, so a layer sees one state throughout. It is all that a graph holds of the cache.
    """

    def __init__(
        self,
        device: Device,
        link: Link,
        layouts: Mapping[int, SlotLayout],
        tiers: Tiers,
        recent: RecentUse,
    ) -> None:
        self._device, self._link, self.recent = device, link, recent
        self._layouts = list(layouts.values())
        self._rows = {index: row for row, index in enumerate(layouts)}
        self._sizes, self._savings, self._is_joined = tiers
        self._slot_sizes = by_layer([layout.sizes for layout in self._layouts])
        self._counts = [layout.layer.shape.experts for layout in self._layouts]
        # As last queued.
        self._addresses = np.full(self._sizes.shape, ABSENT)
        self.nbytes = self.copies = self.hits = self.lookups = 0
        self._arena = torch.empty(0, dtype=torch.uint8, device=device.place)
        self._policy: CachePolicy | None = None
        _, rows, experts = self._sizes.shape
        # A layer's table starts its row, with nothing between the two slots' addresses.
        shape = rows, 2 * experts
        self._table = torch.full(shape, ABSENT, dtype=torch.int64, device=device.place)
        self._uploads = device.host_buffer((3, *shape), torch.int64)
        # Never zeroed: the difference of two readings is right even after an overflow.
        self._uses = torch.zeros(rows, experts, dtype=torch.int32, device=device.place)
        self._reading = device.host_buffer((rows, experts), torch.int32)
        self._chores: list[Iterator[None]] = []
        self._is_learning = True

    @property
    def pack_bytes(self) -> int:
        """The most that it can use."""
        return int(self._sizes.sum())

    @property
    def base_bytes(self) -> int:
        """What a budget in percent is a share of."""
        shapes = [(layout.layer.shape, layout.blocks) for layout in self._layouts]
        return sum(shape.base_bytes // shape.blocks * blocks for shape, blocks in shapes)

    @property
    def held(self) -> np.ndarray:
        return self._addresses != ABSENT

    @property
    def shares_held(self) -> np.ndarray:
        """[base or residual slot], of all experts."""
        return self.held.sum((1, 2)) / sum(self._counts)

    def _own(self, layer: int) -> tuple[int, slice]:
        return self._rows[layer], slice(self._counts[self._rows[layer]])

    def table(self, layer: int) -> Tensor:
        """int64 [base or residual slot, experts], on the device."""
        row = self._rows[layer]
        return self._table[row, : 2 * self._counts[row]].view(2, -1)

    def addresses(self, layer: int) -> np.ndarray:
        """The same, as it will be for the next work that is queued."""
        return self._addresses[:, *self._own(layer)].copy()

    def uses(self, layer: int) -> Tensor:
        return self._uses[self._own(layer)]

    def chances(self, layer: int) -> np.ndarray:
        return self.recent.chances[self._own(layer)]

    def has_lone_bases(self, layer: int) -> bool:
        """Whether it may ever hold one of this layer's without the rest of its expert."""
        return not self._is_joined[self._own(layer)].all()

    def reserve(self, budget: int, for_good: np.ndarray) -> np.ndarray:
        """Take at most `budget` bytes, and fill them. Only once, with the device idle.

        The experts `for_good` go first, whole, and stay. Returns those of them that did fit.
        """
        if self.nbytes:
            raise HybridMoEError("The expert cache has been given its memory already.")
        device = self._device
        stays = likeliest(self.recent.chances, self._sizes.sum(0) * for_good, budget)
        if (stays != for_good).any():
            self._link.unregister()  # The others would now be sent from pages that are not locked.
        entries = np.flatnonzero(self._sizes * stays)
        sizes = self._sizes.flat[entries]
        policy = CachePolicy(self._sizes * ~stays, self._savings, budget - sizes.sum(), self.recent)
        size, (incoming, starts, _) = policy.budget + int(sizes.sum()), policy.fill()
        if not len(incoming) + len(entries):
            return stays
        try:
            self._arena = torch.zeros(size, dtype=torch.uint8, device=device.place)
        except torch.OutOfMemoryError:
            raise HybridMoEError(
                f"{device.name} has no room for {size / 2**30:.1f} GiB of experts. "
                'Lower `device_budget`, or leave it at "auto".'
            ) from None
        self.nbytes, self._room = size, max(min(size, STAGING_BYTES), int(self._sizes.max()))
        self._staging = self._link.staging(self._room)
        if len(entries):
            staging = device.host_buffer((self._room,), torch.uint8)
            self._load(entries, policy.budget + sizes.cumsum() - sizes, staging)
        self._load(incoming, starts, self._staging)
        self._publish(1)
        device.record_event().synchronize()
        self._chores = [self._count_uses()]
        if size < self.pack_bytes:
            self._policy = policy
            self._chores.append(self._replace(policy))
        return stays

    def between_steps(self) -> None:
        """Move counting and replacement on as far as they can go without waiting."""
        for chore in self._chores:
            next(chore, None)  # one that has raised is over

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """For made-up tokens."""
        self._is_learning = False
        try:
            yield
        finally:
            self._is_learning = True
            if self._chores:
                self._chores[0] = self._count_uses()

    def note(self, layer: int, uses: np.ndarray) -> None:
        """For a step whose pairs the device has not counted."""
        row = self._rows[layer]
        if self._is_learning:
            uses = np.pad(uses, (0, self._sizes.shape[2] - len(uses)))
            self._note(uses[None], slice(row, row + 1), self.held[0])

    def adopt(self, layer: int, arriving: np.ndarray) -> list[tuple[int, int, Tensor]]:
        """Makes room for the best of the slots that are streamed in, bool [slot, experts].

        The caller must fill each (slot, expert, target) on the main stream, within this layer, and
        the device must have run all earlier work. Only layers that this step is done with give way.
        """
        if not self._policy or not self._is_learning:
            return []
        row, may_enter = self._rows[layer], np.zeros(self._sizes.shape, bool)
        may_enter[:, *self._own(layer)] = arriving
        may_enter[0, row] &= may_enter[1, row] | ~self._is_joined[row]
        earlier = np.arange(len(self._layouts))[:, None] < row
        incoming, starts, outgoing = self._policy.offer(may_enter, self.held & earlier)
        if not len(incoming):
            return []
        self._withdraw(outgoing)
        self._enter(incoming, starts)
        self._publish(2)
        self.copies += len(incoming)
        return [
            (slot, expert, self._arena[start : start + self._slot_sizes[slot, row, expert]])
            for slot, _, expert, start in self._slots(incoming, starts).tolist()
        ]

    def _note(self, uses: np.ndarray, rows: slice, held: np.ndarray) -> None:
        self.recent.note(uses, rows)
        self.lookups += int(uses.sum())
        self.hits += int(uses[held[rows]].sum())

    def _count_uses(self) -> Iterator[None]:
        before = None
        while True:
            self._device.copy(self._reading, self._uses)
            read, held = self._device.record_event(), self.held[0]
            yield
            while not read.query():
                yield
            now = self._reading.numpy().copy()
            # The first reading holds the warm-up, which says nothing of real use.
            if before is not None:
                self._note(now - before, slice(None), held)
            before = now

    def _replace(self, policy: CachePolicy) -> Iterator[None]:
        device, staging = self._device, self._staging
        while True:
            incoming, starts, outgoing = policy.turn(np.inf if staging is None else self._room)
            if not len(incoming) + len(outgoing):
                yield
                continue
            copies = self._copies(incoming, starts)
            jobs = self._link.gather(copies, staging)
            self._withdraw(outgoing)
            self._publish(0)
            last_read = device.record_event()
            while not all(job.done() for job in jobs):
                yield
            with device.copy_stream():
                device.wait_event(last_read)
                self._link.send(copies, staging, jobs)
                arrived = device.record_event()
            yield
            while not arrived.query():
                yield

            device.wait_event(arrived)
            self._enter(incoming, starts)
            self._publish(1)
            self.copies += len(incoming)

    def _load(self, entries: np.ndarray, starts: np.ndarray, staging: Tensor | None) -> None:
        self._enter(entries, starts)
        while len(entries):
            count = int((self._sizes.flat[entries].cumsum() <= self._room).sum())
            copies = self._copies(entries[:count], starts[:count])
            self._link.send(copies, staging, self._link.gather(copies, staging))
            self._device.record_event().synchronize()
            entries, starts = entries[count:], starts[count:]

    def _slots(self, entries: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Rows of (slot, row, expert, start): two for an entry that is a whole expert."""
        tiers, rows, experts = np.unravel_index(entries, self._sizes.shape)
        own = np.stack([tiers, rows, experts, starts], 1)
        after = np.stack([tiers + 1, rows, experts, starts + self._slot_sizes[0, rows, experts]], 1)
        return np.concatenate([own, after[self._is_joined[rows, experts]]])

    def _copies(self, entries: np.ndarray, starts: np.ndarray) -> list[Copy]:
        return [
            copy
            for slot, row, expert, start in self._slots(entries, starts).tolist()
            for copy in self._layouts[row].copies(expert, slot, self._arena, start)
        ]

    def _enter(self, entries: np.ndarray, starts: np.ndarray) -> None:
        *slots, starts = self._slots(entries, starts).T
        self._addresses[*slots] = self._arena.data_ptr() + starts

    def _withdraw(self, entries: np.ndarray) -> None:
        *slots, _ = self._slots(entries, entries).T
        self._addresses[*slots] = ABSENT

    def _publish(self, buffer: int) -> None:
        """Each caller has a buffer, and has waited for the device since it last used that."""
        rows = self._uploads[buffer].numpy()
        for row, count in enumerate(self._counts):
            rows[row, : 2 * count] = self._addresses[:, row, :count].ravel()
        self._device.copy(self._table, self._uploads[buffer])
