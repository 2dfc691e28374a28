"""Whole models over HTTP: each server in turn gets the same prompts."""

import json
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from vllm_hybrid_moe.bench.servers import Server, running
from vllm_hybrid_moe.errors import HybridMoEError


class Workload(NamedTuple):
    requests: int
    prompt_tokens: int
    new_tokens: int

    def speed(self, arrivals: Sequence[list[float]]) -> float:
        """Tokens a second: of the prompt if one token is asked for, else after the first."""
        if self.new_tokens == 1:
            return self.prompt_tokens / arrivals[0][0]
        return self.requests * (self.new_tokens - 1) / median(t[-1] - t[0] for t in arrivals)


WORKLOADS = {
    "prefill 512": Workload(1, 512, 1),
    "decode 1": Workload(1, 32, 48),
    "decode 4": Workload(4, 32, 48),
    "decode 8": Workload(8, 32, 48),
}
# Ordinary words in any vocabulary.
_TOKEN_IDS = (1000, 20000)


# A peer's own timing loop, with no HTTP: its tokens a second for a single request.
Loop = Callable[[Workload], float]


def llama_bench(program: Path, gguf: Path, threads: int, workload: Workload) -> float:
    _, prompt, new = workload
    sizes = {"-p": prompt, "-n": 0} if new == 1 else {"-p": 0, "-n": new, "-d": prompt}
    options = {"-m": gguf, "-t": threads, "-r": 1, "-o": "json", **sizes}
    result = subprocess.run(_command(program, options), capture_output=True, text=True)
    if result.returncode:
        raise HybridMoEError(f"{program} ended with {result.returncode}: {result.stderr[-500:]}")
    return float(json.loads(result.stdout)[0]["avg_ts"])


def llama_command(program: Path, gguf: Path, threads: int) -> list[str]:
    slots = max(workload.requests for workload in WORKLOADS.values())
    options = {"-m": gguf, "-t": threads, "-tb": threads, "-np": slots, "-c": slots * 1024}
    # Its prompt cache would only copy state that no later request shares.
    options["--cache-ram"] = 0
    return _command(program, options)


def _command(program: Path, options: Mapping[str, object]) -> list[str]:
    return [str(program), *(str(word) for option in options.items() for word in option)]


def _arrivals(server: Server, new_tokens: int, prompt: list[int]) -> list[float]:
    """Seconds from the request to each streamed piece."""
    request = {
        "prompt": prompt,
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    connection, start = server.connect(), time.perf_counter()
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(request), headers)
    lines = [(line, time.perf_counter() - start) for line in connection.getresponse()]
    pieces = [(json.loads(line[6:]), at) for line, at in lines if line.startswith(b"data: {")]
    usage = pieces[-1][0].get("usage") if pieces else None
    if not usage or usage["completion_tokens"] != new_tokens:
        raise HybridMoEError(f"A server did not give the {new_tokens} tokens asked: {lines[-3:]}")
    return [at for piece, at in pieces if piece["choices"]][:new_tokens]


def _run(server: Server, workload: Workload, seed: int) -> list[list[float]]:
    shape = workload.requests, workload.prompt_tokens
    prompts = np.random.default_rng([seed, *workload]).integers(*_TOKEN_IDS, shape).tolist()
    with ThreadPoolExecutor(workload.requests) as clients:
        return list(clients.map(partial(_arrivals, server, workload.new_tokens), prompts))


def _percentiles(name: str, seconds: list[float]) -> dict[str, float]:
    points = (50, 99) if seconds else ()
    return {f"{name}_p{p}_ms": float(np.percentile(seconds, p)) * 1e3 for p in points}


def compare(
    servers: Mapping[str, Server], loops: Mapping[str, Loop], peers: Sequence[str], turns: int
) -> Iterator[dict[str, Any]]:
    for server in servers.values():
        _run(server, Workload(2, 16, 4), seed=0)
    for title, workload in WORKLOADS.items():
        runs: dict[str, list[list[list[float]]]] = defaultdict(list)
        samples: dict[str, list[float]] = defaultdict(list)
        for turn in range(turns):
            for name, loop in loops.items() if workload.requests == 1 else ():
                samples[name].append(loop(workload))
            for name, server in servers.items():
                runs[name].append(_run(server, workload, turn))
                samples[name].append(workload.speed(runs[name][-1]))
        speeds = {name: median(values) for name, values in samples.items()}
        for name in speeds:
            requests = [arrivals for result in runs[name] for arrivals in result]
            gaps = [after - before for times in requests for before, after in pairwise(times)]
            yield {
                "work": title,
                "contender": name,
                "tokens_s": speeds[name],
                **{f"x {peer}": speeds[name] / speeds[peer] for peer in peers if peer in speeds},
                **_percentiles("first_token", [times[0] for times in requests]),
                **_percentiles("between_tokens", gaps),
            }


def serving_rows(
    commands: Mapping[str, Sequence[str]],
    loops: Mapping[str, Loop],
    peers: Sequence[str],
    turns: int,
) -> list[dict[str, Any]]:
    with TemporaryDirectory() as logs, ExitStack() as stack:
        servers = {
            name: stack.enter_context(running(command, Path(logs, f"server-{number}.log")))
            for number, (name, command) in enumerate(commands.items())
        }
        return list(compare(servers, loops, peers, turns))
