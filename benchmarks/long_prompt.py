"""What one request's long prompt does to another's stream, and to its own time, with no GPU.

python benchmarks/long_prompt.py [--tokens 8000] [--turns 2]
"""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from openai import OpenAI

from vllm_hybrid_moe.bench.servers import HOST, running, vllm_command

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def prompt_seconds(client: OpenAI, tokens: int) -> float:
    prompt, start = random.choices(range(100, 40000), k=tokens), time.monotonic()
    client.completions.create(model=MODEL, prompt=prompt, max_tokens=1)
    return time.monotonic() - start


def turn(client: OpenAI, tokens: int) -> dict[str, float]:
    alone, arrivals = prompt_seconds(client, tokens), []
    stream = client.completions.create(
        model=MODEL, prompt="Once", max_tokens=4000, stream=True, extra_body={"ignore_eos": True}
    )
    with stream, ThreadPoolExecutor(1) as other:
        next(stream), next(stream)
        job = other.submit(prompt_seconds, client, tokens)
        while not job.done():
            next(stream)
            arrivals.append(time.monotonic())
    return {
        "alone_s": alone,
        "times_alone": job.result() / alone,
        "longest_gap_s": max(later - earlier for earlier, later in pairwise(arrivals)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--turns", type=int, default=2)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        running(vllm_command(MODEL), Path(folder, "server.log")) as server,
    ):
        client = OpenAI(base_url=f"http://{HOST}:{server.port}/v1", api_key="none", timeout=3600)
        prompt_seconds(client, 64)
        for _ in range(args.turns):
            print(json.dumps(turn(client, args.tokens)), flush=True)


if __name__ == "__main__":
    main()
