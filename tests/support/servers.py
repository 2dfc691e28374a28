"""`vllm serve` as a user starts it."""

import os
from contextlib import contextmanager

from vllm_hybrid_moe.bench.servers import HOST, running, vllm_command


def user_environment(**changes):
    """Without what the tests, or an engine in their process, set for themselves."""
    ours = "TRITON_INTERPRET", "VLLM_MLA_DISABLE"
    return {k: v for k, v in os.environ.items() if k not in ours} | changes


@contextmanager
def serve(model, folder, *flags, environment=None, **settings):
    command = vllm_command(model, *flags, **settings)
    with running(command, folder / "server.log", environment or user_environment()) as server:
        yield server


def url_of(server):
    return f"http://{HOST}:{server.port}/v1"


def client_of(server):
    from openai import OpenAI

    return OpenAI(base_url=url_of(server), api_key="none", max_retries=0)


def metric(server, name, **labels):
    connection = server.connect()
    connection.request("GET", "/metrics")
    lines = connection.getresponse().read().decode().splitlines()
    wanted = [f'{label}="{value}"' for label, value in labels.items()]
    series = (line for line in lines if line.startswith(name + "{"))
    return sum(float(line.split()[-1]) for line in series if all(w in line for w in wanted))
