"""Make torchrun's agent follow the cluster's rounds.

A handler alone cannot do it. The agent would die if a round ended while it assigned
ranks through the store, it counts restarts for itself, and it tells a handler nothing
of its workers. So some of its private methods are wrapped, on agents that use muster.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.distributed.elastic.agent.server.api import RunResult, Worker, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from muster_rdzv._torchrun.handler import Handler, error_of
from muster_rdzv._torchrun.sidecar import Round
from muster_rdzv._torchrun.signals import StopSignals
from muster_rdzv._torchrun.workers import Workers

_WRAPPED = ("_rendezvous", "_assign_worker_ranks", "_start_workers", "_monitor_workers", "_exit_barrier")
# When a round ends, the cluster waits only seconds to hear what each node saw.
_LONGEST_MONITOR_INTERVAL = 0.1


@functools.cache
def patch_agents() -> None:
    """torchrun makes its agent after the handler, and does not show it to the handler, so patch the class."""
    if missing := [name for name in _WRAPPED if not hasattr(LocalElasticAgent, name)]:
        raise RendezvousError(f"muster-rdzv does not support torch {torch.__version__}: its agent has no {missing[0]}.")
    stock_run = LocalElasticAgent.run

    @functools.wraps(stock_run)
    def run(agent: LocalElasticAgent, *args: Any, **kwargs: Any) -> RunResult:
        handler = agent.get_worker_group().spec.rdzv_handler
        if not isinstance(handler, Handler):
            return stock_run(agent, *args, **kwargs)
        with _AgentPatch(agent, handler) as patch:
            return patch.conclude(stock_run(agent, *args, **kwargs))

    LocalElasticAgent.run = run  # type: ignore[method-assign]


class _AgentPatch:
    """Has a method for each of _WRAPPED, which takes its place on one agent."""

    def __init__(self, agent: Any, handler: Handler) -> None:
        self._agent, self._handler = agent, handler
        self._spec: WorkerSpec = agent.get_worker_group().spec
        self._logs = agent._logs_specs
        self._stock = {name: getattr(agent, name) for name in _WRAPPED}
        self._workers: Workers | None = None
        self._signals = StopSignals(lambda number: handler.sidecar.tell_signal(number))

    def __enter__(self) -> _AgentPatch:
        for name in _WRAPPED:
            setattr(self._agent, name, getattr(self, name))
        self._spec.monitor_interval = min(self._spec.monitor_interval, _LONGEST_MONITOR_INTERVAL)
        grace = getattr(self._agent, "_shutdown_timeout", None)
        self._handler.join(self._spec.local_world_size, self._spec.max_restarts, grace)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            # torchrun leaves this out after a signal. It may wait for other nodes, and no signal may cut that short.
            with self._signals.held():
                self._handler.shutdown()
        finally:
            self._signals.restore()
            self._close_workers()

    def conclude(self, own: RunResult | None) -> RunResult:
        """Return the job's result, and not that of this node's workers."""
        result = self._handler.result
        if result is None or result.status == 0:
            # The agent returns None if it had no workers at the end, and its caller would crash on that.
            return own or RunResult(WorkerState.SUCCEEDED)
        if own is None or not own.failures:
            raise error_of(result)
        # torchrun's root cause is only this node's first failure, so add the cluster's finding.
        failed = ChildFailedError(self._spec.get_entrypoint_name(), own.failures)
        failed.args = (f"{failed}\n{result.message}",)
        raise failed

    def _close_workers(self) -> None:
        if self._workers is not None:
            self._workers.close()

    def _rendezvous(self, group: WorkerGroup) -> None:
        self._close_workers()
        self._stock["_rendezvous"](group)
        round_ = self._handler.round
        self._spec.max_restarts = round_.max_restarts
        self._agent._remaining_restarts = round_.max_restarts - round_.restarts

    def _assign_worker_ranks(self, *_: object, **__: object) -> list[Worker]:
        first, size = self._handler.round.first_rank, self._handler.round.world_size
        return [Worker(i, first + i, first + i, size, size) for i in range(self._spec.local_world_size)]

    def _start_workers(self, group: WorkerGroup) -> dict[int, Any]:
        runs_function = not isinstance(self._spec.entrypoint, str)
        self._workers = Workers(self._handler.sidecar, self._handler.round, self._logs, runs_function)
        self._agent._logs_specs = self._workers
        # A signal during the start would leave workers that are not tracked.
        with self._signals.held(), self._signals.installed():
            pids: dict[int, Any] = self._stock["_start_workers"](group)
            self._workers.watch(self._agent._pcontext, self._signals)
        return pids

    def _monitor_workers(self, group: WorkerGroup) -> RunResult:
        assert self._workers is not None
        self._workers.observe()
        own: RunResult = self._stock["_monitor_workers"](group)
        if own.state not in (WorkerState.SUCCEEDED, WorkerState.FAILED):
            return own
        self._workers.observe(final=True)
        self._agent._in_exit_barrier = True  # so that its health check does not expect progress
        upcoming = self._handler.look_ahead()
        self._agent._in_exit_barrier = False
        if isinstance(upcoming, Round) or upcoming.status == 0 and own.is_failed():
            # The agent now asks num_nodes_waiting, and goes to the next rendezvous with no restart of its own.
            return RunResult(WorkerState.HEALTHY)
        self._agent._remaining_restarts = 0
        return own

    def _exit_barrier(self) -> None:
        """_monitor_workers has already waited for the other nodes."""
