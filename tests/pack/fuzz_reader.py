"""Opens mangled copies of a pack, with little memory and time: fuzz_reader.py PACK ROUNDS SEED.

Each must be refused by name, or read as the whole one does. Prints how many were refused.
"""

import resource
import signal
import sys
from pathlib import Path

import numpy as np
import psutil

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.pack.container import ALIGNMENT
from vllm_hybrid_moe.pack.reader import Pack

SPARE_BYTES, CPU_SECONDS_EACH = 2**28, 1
ABSURD = [2**64 - 1, 2**63, 2**62, 2**40, 2**32, 2**31 - 1, 2**20, 0]


def contents(path):
    (pack := Pack(path)).verify()
    tables = {index: layer.table() for index, layer in pack.layers.items()}
    planes = [plane.numpy().tobytes() for layer in pack.layers.values() for plane in layer.planes]
    fields = [np.array(field).tolist() for table in tables.values() for field in table[1:]]
    return pack.origin, list(tables), planes, fields


def mangled(whole, random):
    data, header = bytearray(whole), len(whole[:ALIGNMENT].rstrip(b"\0"))
    for _ in range(random.integers(1, 3)):
        page_start = random.integers(len(whole) // ALIGNMENT) * ALIGNMENT + random.integers(64)
        at = random.integers(header) if random.random() < 0.7 else page_start
        match random.integers(5):
            case 0 | 1:
                data[at : at + 1] = [whole[at] ^ 1 << random.integers(8)]
            case 2:
                data[at : at + 8] = ABSURD[random.integers(len(ABSURD))].to_bytes(8, "little")
            case 3:
                data[at : at + 4] = random.bytes(4)
            case 4:
                del data[at : at + random.choice([1, ALIGNMENT, len(data)])]
    return data


def main(path, rounds, seed):
    whole, expected, random = path.read_bytes(), contents(path), np.random.default_rng(seed)
    limit = psutil.Process().memory_info().data + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    refused = 0
    for number in range(rounds):
        path.unlink()
        path.write_bytes(mangled(whole, random))
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_EACH)  # its signal ends the process
        try:
            assert contents(path) == expected, f"round {number} was misread"
        except HybridMoEError as error:
            assert str(path) in str(error), error
            refused += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(refused)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
