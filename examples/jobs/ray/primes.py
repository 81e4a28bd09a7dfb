"""Count the primes below 100,000, with one actor on each GPU of the Ray cluster."""

import math
import os
from typing import Any

import ray

LIMIT = 100_000


class Counter:
    def count(self, numbers: range) -> tuple[str, int]:
        primes = sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers)
        return os.environ["MUSTER_NODE_NAME"], primes


def main() -> None:
    ray.init()  # RAY_ADDRESS names the head
    size = int(os.environ["MUSTER_NODE_COUNT"])
    actor: Any = ray.remote(num_gpus=1)(Counter)
    counters = [actor.remote() for _ in range(size)]
    results = ray.get([counter.count.remote(range(2 + i, LIMIT, size)) for i, counter in enumerate(counters)])
    nodes = sorted(node for node, _ in results)
    print(f"{sum(primes for _, primes in results)} primes, counted on {', '.join(nodes)}")


if __name__ == "__main__":
    main()
