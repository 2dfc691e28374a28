"""Converting a model, opening it again, and loading its pack from a cold disk."""

import argparse
import json
import mmap
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import psutil

from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.machine import cpu_name
from vllm_hybrid_moe.moe.experts import open_experts
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.store import open_pack


def seconds_of(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def own_memory():
    """Without the page cache of mapped files."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def convert(model):
    before = peak = own_memory()
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(seconds_of, lambda: open_pack(Checkpoint(model), Settings()))
        while not job.done():
            peak = max(peak, own_memory())
            time.sleep(0.02)
    return {"seconds": job.result(), "peak GB": (peak - before) / 1e9}


def read_directly(path):
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        buffer = mmap.mmap(-1, 2**24)
        while file.readinto(buffer) == len(buffer):
            pass


def cold_load(path, turns=3):
    def cold(job):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return path.stat().st_size / seconds_of(job) / 1e6

    jobs = lambda: read_directly(path), lambda: Pack(path).verify()
    disk, pack = map(median, zip(*(map(cold, jobs) for _ in range(turns)), strict=True))
    return {"disk MB/s": disk, "pack MB/s": pack, "ratio": pack / disk}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = Checkpoint(parser.parse_args().model).folder
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HYBRID_MOE_CACHE"] = cache
        figures = {
            "cpu": cpu_name(),
            "conversion": convert(model),
            "cold load": cold_load(open_pack(Checkpoint(model), Settings()).path),
            "opening again, seconds": seconds_of(lambda: open_experts(model, Settings())),
        }
    print(json.dumps(figures, indent=1))
