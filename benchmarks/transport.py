"""Round trips to an actor on another Ray node: our link, a Compiled Graph and an actor call.

RAY_ADDRESS=HEAD:PORT python benchmarks/transport.py
"""

import statistics
import time
from collections.abc import Callable

import ray
from ray.dag import InputNode
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vllm_hybrid_moe.pool.remote.link import Address, Connection, Listener, new_keys

SIZES = {"1 token of Granite": 4096, "1 of DeepSeek-V3": 28672, "64 of it": 64 * 28672}
LARGEST = max(SIZES.values())


@ray.remote(num_cpus=0)
class Echo:
    def call(self, message: bytes) -> bytes:
        return message

    def listen(self, key: bytes) -> Address:
        self.listener = Listener(ray.util.get_node_ip_address(), LARGEST)
        self.listener.admit(key)
        return self.listener.address

    def serve(self) -> None:
        while True:
            self.listener.send(*self.listener.receive())


def microseconds(trip: Callable[[bytes], object], message: bytes) -> float:
    times = []
    for _ in range(max(20, 2**20 // len(message))):
        start = time.perf_counter()
        trip(message)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def main() -> None:
    ray.init()
    here = ray.get_runtime_context().get_node_id()
    node = next(n["NodeID"] for n in ray.nodes() if n["Alive"] and n["NodeID"] != here)
    far = Echo.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
    linked, compiled, plain = (far.remote() for _ in range(3))
    keys = new_keys()
    connection = Connection(ray.get(linked.listen.remote(keys.public)), keys, LARGEST)
    linked.serve.remote()
    with InputNode() as given:
        graph = compiled.call.bind(given).experimental_compile(_buffer_size_bytes=2 * LARGEST)

    def over_link(message: bytes) -> object:
        connection.send(message)
        return connection.receive()

    trips = {
        "ZeroMQ with CURVE": over_link,
        "Compiled Graph": lambda message: ray.get(graph.execute(message)),
        "actor call": lambda message: ray.get(plain.call.remote(message)),
    }
    for label, size in SIZES.items():
        found = (f"{name} {microseconds(trip, bytes(size)):.0f} µs" for name, trip in trips.items())
        print(f"{label}: {', '.join(found)}", flush=True)


if __name__ == "__main__":
    main()
