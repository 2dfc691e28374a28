"""The device's address space. Regions lie far apart, and no address is used twice."""

import ctypes
from itertools import count
from pathlib import Path

import numpy as np

# Above every address of the host.
FIRST_REGION, REGION_BITS = 1 << 12, 36
POISON = 0xFF  # NaN as a float, and -1 as an integer


class Fault(Exception):
    """What would stop a real GPU, or let it compute with the wrong bytes."""


def host_bytes(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def host_permissions(address):
    """Such as `r--s`. Empty if nothing is mapped there."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, *_ = line.split()
        start, end = (int(edge, 16) for edge in span.split("-"))
        if start <= address < end:
            return permissions
    return ""


class Memory:
    def __init__(self):
        self._regions, self._numbers = {}, count(FIRST_REGION)
        # Of page-locked RAM, by its address on the host: its size, and its address on the device.
        self.locked = {}

    def map(self, data):
        address = next(self._numbers) << REGION_BITS
        self._regions[address >> REGION_BITS] = data
        return address

    def unmap(self, address):
        del self._regions[address >> REGION_BITS]

    def device_address(self, pointer):
        """None for pageable RAM."""
        if pointer >> REGION_BITS >= FIRST_REGION:
            return pointer
        for start, (size, address) in self.locked.copy().items():
            if start <= pointer < start + size:
                return address + pointer - start
        return None

    def at(self, address, size, writes=False):
        """The bytes there, which must lie in one live region."""
        number, offset = divmod(address, 1 << REGION_BITS)
        if (data := self._regions.get(number)) is None:
            raise Fault(f"{address:#x} is in no live allocation or registered range")
        if offset + size > len(data):
            raise Fault(f"out of bounds: byte {offset + size - 1} of {len(data)}")
        if writes and not data.flags.writeable:
            raise Fault(f"{address:#x} is read-only")
        return data[offset : offset + size]

    def reach(self, addresses, size, writes):
        """For each region that these accesses fall in: its bytes, which they are, and where."""
        low, high = int(addresses.min()), int(addresses.max())
        if low >> REGION_BITS == high >> REGION_BITS:
            yield self.at(low, high + size - low, writes), ..., addresses - np.uint64(low)
            return
        numbers = addresses >> np.uint64(REGION_BITS)
        for number in np.unique(numbers):
            ((data, _, offsets),) = self.reach(addresses[numbers == number], size, writes)
            yield data, numbers == number, offsets
