"""Integrate 4 / (1 + x^2) from 0 to 1, with the slices dealt out to the ranks."""

import os

from mpi4py import MPI

SLICES = 60_000


def main() -> None:
    world = MPI.COMM_WORLD
    share = sum(4 / (1 + ((i + 0.5) / SLICES) ** 2) for i in range(world.rank, SLICES, world.size)) / SLICES
    node = os.environ["MUSTER_NODE_NAME"]
    print(f"rank {world.rank} of {world.size} on {node}: pi is {world.allreduce(share):.8f}")


if __name__ == "__main__":
    main()
