"""Ends and closes the runs of a long-lived agent, whose ranks may be on other hosts."""

import glob
import logging
import time

from rankwatch.settings.retention import RETENTION
from rankwatch_agent.errors import CommandError
from rankwatch_agent.forward.lane import Backlog
from rankwatch_agent.pipeline.agent import Agent
from rankwatch_agent.pipeline.attempt import Attempt
from rankwatch_agent.pipeline.retention import start_pruning
from rankwatch_agent.store.cursors import Cursors
from rankwatch_agent.store.reader import StoreReader
from rankwatch_agent.store.tables import STORE_SUFFIX

# All the ranks that it has heard of are gone, but the job has more, or they did not exit in order.
_LATE_RANK_S = 5.0
# A rank reports every few seconds, also while it waits. This is long enough to call a hang first.
_SILENCE_S = 900.0
# A rank's last metrics follow its last records, and belong in the same store.
_LINGER_S = 2.0
_PERIOD_S = 0.1

_log = logging.getLogger(__name__)


class Housekeeping:
    """Used on the pipeline's thread."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._last_tick_s = 0.0
        if (age_s := agent.settings[RETENTION]) is not None:
            start_pruning(agent.folder, age_s)
        # Stores of runs that are over, with data that a destination still waits for.
        self._leftovers: list[Backlog] = []
        pattern = f"[!.]*/{glob.escape(agent.name)}.*{STORE_SUFFIX}"
        for path in sorted(agent.folder.glob(pattern), key=lambda path: path.stat().st_mtime):
            cursors = Cursors(path)
            # A backend that is new to the agent is not sent its old runs. `rankwatch flush` does that.
            if any(lane.destination.lane in cursors for lane in agent.forwarder.lanes):
                try:
                    if (store := StoreReader(path)).format_version():
                        self._keep_if_queued(Backlog(store, cursors))
                except CommandError as error:
                    _log.warning("%s", error)

    def tick(self) -> None:
        if time.monotonic() - self._last_tick_s < _PERIOD_S:
            return
        self._last_tick_s = time.monotonic()
        agent = self._agent
        for key, attempt in list(agent.attempts.items()):
            silent_s = time.monotonic() - attempt.last_seen_s
            if attempt.is_running and _is_over(attempt, silent_s):
                attempt.ranks_are_gone()
            elif attempt.is_judged and silent_s > (2 * _SILENCE_S if attempt.spool.spare else _LINGER_S):
                backlog = attempt.spool.backlog
                agent.forget(key)
                if backlog.tables.path.exists() and not attempt.spool.store.is_in_memory:
                    self._keep_if_queued(Backlog(StoreReader(backlog.tables.path), backlog.cursors))
        for oldest in self._leftovers[:1]:
            if not (agent.forwarder.holds(oldest) and agent.forwarder.queued(oldest)):
                agent.forwarder.remove(self._leftovers.pop(0))

    def shut_down(self) -> bool:
        """For an agent that stops. True once the runs that are over have their verdicts.

        The others are left open: the next agent of this name takes them up from their stores.
        """
        attempts = self._agent.attempts.values()
        for attempt in attempts:
            if _is_over(attempt, _LATE_RANK_S):
                attempt.ranks_are_gone()
        return all(attempt.is_running or attempt.is_judged for attempt in attempts)

    def _keep_if_queued(self, backlog: Backlog) -> None:
        if self._agent.forwarder.queued(backlog):
            self._agent.forwarder.add(backlog)
            self._leftovers.append(backlog)


def _is_over(attempt: Attempt, silent_s: float) -> bool:
    job = attempt.engine.job
    if silent_s > _SILENCE_S:
        return True
    if not job.ranks:
        return attempt.gateway.is_finished if attempt.gateway else silent_s >= _LATE_RANK_S
    all_exited = job.exited >= job.ranks.keys() and attempt.engine.has_all_ranks()
    return all_exited or (silent_s >= _LATE_RANK_S and attempt.gone_ranks() >= job.ranks.keys())
