"""torchrun's RendezvousHandler for muster."""

from __future__ import annotations

from torch.distributed import HashStore
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousError,
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)

from muster_rdzv._binary import find_binary
from muster_rdzv._torchrun import options
from muster_rdzv._torchrun.sidecar import Result, Round, Sidecar

_ERRORS_BY_STATUS: dict[int, type[RendezvousError]] = {
    0: RendezvousGracefulExitError,
    1: RendezvousClosedError,
    3: RendezvousConnectionError,
}


class Handler(RendezvousHandler):
    """One node's membership of a run. agent.py tells it what torchrun's interface leaves out."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        self._binary = find_binary()
        self._run_id = parameters.run_id
        self._flags = [
            *options.size_flags(parameters.min_nodes, parameters.max_nodes),
            # Every job that names no id has this one, and their nodes would mix.
            f"--rdzv-id={'' if parameters.run_id == 'none' else parameters.run_id}",
            *options.endpoint_flags(parameters.endpoint),
            *options.address_flags(parameters.local_addr),
            *options.conf_flags(parameters.config),
        ]
        self._sidecar: Sidecar | None = None
        self._upcoming: Round | Result | None = None
        self._round: Round | None = None
        self._closed = False

    def join(self, ranks: int, max_restarts: int, grace: int | None) -> None:
        flags = [f"--nproc-per-node={ranks}", *options.restart_flags(max_restarts), *options.grace_flags(grace)]
        self._sidecar = Sidecar(self._binary, flags + self._flags)

    @property
    def sidecar(self) -> Sidecar:
        if self._sidecar is None:
            raise RendezvousError(
                "The muster back end needs torch's LocalElasticAgent: use torchrun or elastic_launch."
            )
        return self._sidecar

    @property
    def round(self) -> Round:
        """The round that next_rendezvous last returned."""
        assert self._round is not None
        return self._round

    @property
    def result(self) -> Result | None:
        """How the job ended, once that is known."""
        return self._upcoming if isinstance(self._upcoming, Result) else None

    def look_ahead(self) -> Round | Result:
        """Wait for what next_rendezvous will bring. The workers must be gone."""
        if self._upcoming is None:
            self._upcoming = self.sidecar.next()
        return self._upcoming

    def next_rendezvous(self) -> RendezvousInfo:
        upcoming = self.look_ahead()
        if isinstance(upcoming, Result):
            raise error_of(upcoming)
        self._round, self._upcoming = upcoming, None
        # The agents share nothing through their store, so a round that ends cannot break one.
        workers_store = RendezvousStoreInfo(upcoming.store_host, upcoming.store_port)
        return RendezvousInfo(HashStore(), upcoming.node_rank, upcoming.nodes, workers_store)

    def num_nodes_waiting(self) -> int:
        """Positive when the workers must restart, for whatever reason. A spare alone is none."""
        return int(self._upcoming is not None or self.sidecar.round_ended)

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return "muster"

    def get_run_id(self) -> str:
        return self._run_id

    def is_closed(self) -> bool:
        return self._closed or self.result is not None

    def set_closed(self) -> None:
        """Leave the run. Only the cluster ends it for the others."""
        self._closed = True
        if self._sidecar is not None:
            self._sidecar.close()

    def shutdown(self) -> bool:
        self.set_closed()
        return True


def error_of(result: Result) -> RendezvousError:
    return _ERRORS_BY_STATUS.get(result.status, RendezvousError)(result.message)
