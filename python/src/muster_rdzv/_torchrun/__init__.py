"""The back end that torchrun knows as ``--rdzv-backend=muster``.

torchrun starts and stops the workers. A ``muster sidecar`` process beside it holds
the node's lease, serves the workers' store, and learns from the cluster what is next.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters


def entry_point() -> Callable[[RendezvousParameters], RendezvousHandler]:
    """Called by torch in the middle of its own import, whichever back end is wanted."""
    return _create_handler


def _create_handler(parameters: RendezvousParameters) -> RendezvousHandler:
    from muster_rdzv._torchrun.agent import patch_agents
    from muster_rdzv._torchrun.handler import Handler

    handler = Handler(parameters)
    patch_agents()
    return handler
