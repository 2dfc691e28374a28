"""Load a server for a while, in every way at once, and watch its memory.

python benchmarks/soak.py [--minutes 20]

The settings are the defaults but for pool="ray", as with a GPU, which gives a unit to kill. Exits
with 1 if a request fails, or memory moves by more than 2 % once the KV cache is full.
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, cycle
from pathlib import Path
from typing import Any

import psutil
from openai import OpenAI

from vllm_hybrid_moe.bench.servers import HOST, Server, running, vllm_command
from vllm_hybrid_moe.config import LEVEL_KEY
from vllm_hybrid_moe.layout import LEVELS

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FLAGS = "--enable-auto-tool-choice", "--tool-call-parser", "granite"
CONCURRENCIES = (1, 8, 32, 2, 16, 4)
LONG_TOKENS = 16384
MAX_CHANGE = 0.02
KILL_SECONDS = 60
CITIES = ("Paris", "Tokyo", "Rome", "Madrid", "Berlin", "Cairo", "Oslo", "Lima")
TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


class Soak:
    def __init__(self, server: Server, folder: Path) -> None:
        self.server, self.folder, self.done = server, folder, Counter[str]()
        url = f"http://{HOST}:{server.port}/v1"
        self.client = OpenAI(base_url=url, api_key="none", max_retries=0, timeout=3600)
        self.messages: list[Any] = []
        self.cities, self.at_once, self.seeds = cycle(CITIES), cycle(CONCURRENCIES), count()

    def level(self) -> dict[str, Any]:
        name = random.Random(next(self.seeds)).choice(list(LEVELS))
        return {"vllm_xargs": {LEVEL_KEY: name}}

    def bench(self, at_once: int | None = None) -> None:
        at_once = at_once or next(self.at_once)
        prompts = max(4, at_once + at_once // 2)
        options = (
            f"--host {HOST} --port {self.server.port} --model {MODEL} --dataset-name random "
            f"--random-input-len 96 --random-output-len 24 --random-range-ratio 0.5 "
            f"--num-prompts {prompts} --max-concurrency {at_once} --seed {next(self.seeds)} "
            "--save-result --result-filename result.json"
        )
        command = [vllm_command(MODEL)[0], "bench", "serve", *options.split()]
        command += ["--extra-body", json.dumps(self.level())]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)
        completed = json.loads((self.folder / "result.json").read_text())["completed"]
        self.done.update({f"requests, {at_once} at once": completed, "failed": prompts - completed})

    def complete(self, tokens: int, **options: Any) -> Any:
        prompt = random.Random(next(self.seeds)).choices(range(100, 40000), k=tokens)
        extra = {"ignore_eos": True} | self.level()
        return self.client.completions.create(
            model=MODEL, prompt=prompt, extra_body=extra, **options
        )

    def cancel(self) -> None:
        """Once while it decodes, and once before its first token."""
        with self.complete(32, max_tokens=500, stream=True) as stream:
            next(stream), next(stream)
        self.complete(256, max_tokens=500, stream=True).close()
        self.done["cancelled"] += 2
        time.sleep(10)

    def kill_unit(self) -> None:
        time.sleep(KILL_SECONDS)
        family = psutil.Process(self.server.process.pid).children(recursive=True)
        [unit] = (process for process in family if process.name().startswith("ray::UnitActor"))
        unit.kill()
        self.done["units killed"] += 1

    def fill_cache(self) -> None:
        """With no GPU, the KV cache takes its pages as they fill."""
        size = re.search(r"KV cache size: ([\d,]+) tokens", self.server.log.read_text())
        for _ in range(int(size[1].replace(",", "")) // 256 + 1):
            self.complete(256, max_tokens=1)

    def long_prompt(self) -> None:
        usage = self.complete(LONG_TOKENS, max_tokens=4).usage
        self.done["tokens in the long prompt"] = usage.prompt_tokens

    def converse(self) -> None:
        self.messages.append({"role": "user", "content": f"The weather in {next(self.cities)}?"})
        forced = {"type": "function", "function": {"name": "get_weather"}}
        for choice in (forced, "auto"):
            reply = self.client.chat.completions.create(
                model=MODEL,
                messages=self.messages,
                tools=[TOOL],
                tool_choice=choice,
                temperature=0,
                max_tokens=40,
                extra_body=self.level(),
            )
            self.messages.append(
                (message := reply.choices[0].message).model_dump(exclude_none=True)
            )
            for call in message.tool_calls or ():
                self.messages.append({"role": "tool", "tool_call_id": call.id, "content": "21 C"})
                self.done["tool calls"] += 1
        self.done["tokens in the conversation"] = reply.usage.total_tokens
        time.sleep(10)

    def memory(self) -> int:
        """Of all the server's processes, without files, which other programs may share."""
        total, leader = 0, psutil.Process(self.server.process.pid)
        for process in (leader, *leader.children(recursive=True)):
            with suppress(OSError):
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                kinds = (line.split() for line in lines)
                total += sum(int(n[1]) for n in kinds if n[0] in ("Pss_Anon:", "Pss_Shmem:"))
        return total * 1024

    def run(self, seconds: float) -> list[int]:
        with ThreadPoolExecutor(5) as clients:
            warm_up = (
                *(clients.submit(work) for work in (self.converse, self.cancel)),
                clients.submit(self.bench, max(CONCURRENCIES)),
                clients.submit(self.complete, 2500, max_tokens=4),
                clients.submit(self.fill_cache),
            )
            for job in warm_up:
                job.result()
            self.done = Counter(failed=self.done["failed"])
            end, sizes = time.monotonic() + seconds, []

            def repeat(work: Callable[[], None]) -> None:
                while time.monotonic() < end:
                    work()

            works = self.bench, self.cancel, self.converse, self.kill_unit
            jobs = [clients.submit(repeat, work) for work in works]
            jobs.append(clients.submit(lambda: (time.sleep(seconds / 3), self.long_prompt())))
            while not all(job.done() for job in jobs):
                sizes.append(self.memory())
                time.sleep(5)
            for job in jobs:
                job.result()
        return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    folder = Path(tempfile.mkdtemp(prefix="soak"))
    print(f"The server's log is in {folder}", flush=True)
    with running(vllm_command(MODEL, *FLAGS, pool="ray", units=1), folder / "server.log") as server:
        soak = Soak(server, folder)
        sizes, is_healthy = soak.run(60 * minutes), server.is_healthy()
    (folder / "memory.json").write_text(json.dumps(sizes))
    change = max(sizes) / min(sizes) - 1
    for name, number in sorted(soak.done.items()):
        print(f"{name}: {number}")
    print(f"memory: {min(sizes) / 1e9:.3f} to {max(sizes) / 1e9:.3f} GB ({change:.2%})")
    raise SystemExit(bool(soak.done["failed"] or change > MAX_CHANGE or not is_healthy))


if __name__ == "__main__":
    main()
