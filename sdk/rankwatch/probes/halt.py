"""Stops the job after a critical finding, before it can overwrite a good checkpoint."""

import os
import threading
import time
from typing import NoReturn

from rankwatch.probes.saves import saves
from rankwatch.probes.weights import record_weights_and_state
from rankwatch.safety import guard
from rankwatch.schema.findings import Finding
from rankwatch.schema.integrity import CheckBeforeSave
from rankwatch.schema.steps import BACKWARD, DATA, FORWARD, OPTIMIZER
from rankwatch.schema.tensors import STATE_BEFORE, WEIGHT_SAVED
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.halt import HALT

EXIT_STATUS = 65
_LISTENING_PERIOD_S = 0.4
_ANY_STEP = -1
_VERDICT_WAIT_S = 5.0
# Time for the peers to hear of the finding too, before this rank's exit breaks their collectives.
_PEER_WAIT_S = 3.0
# A rank that waits for a peer which has halted never reaches its next step, and is ended from outside.
_LEAST_PATIENCE_S = 10.0
_PATIENCE_STEPS = 3
# Ending a rank while it saves would leave half a checkpoint.
_PATIENCE_WHILE_SAVING_S = 600.0


class Halt(Probe):
    """It leaves through SystemExit, so `finally` blocks run, and any save in them is refused as well."""

    name = "halt"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._cause: Finding | None = None
        self._has_said = False
        self._saves = saves(recorder)
        self._step_s = 0.0
        self._last_check: tuple[Step, bool] | None = None
        listen = guard.guarded(self.part)(self._listen)
        threading.Thread(target=listen, name="rankwatch-halt", daemon=True).start()

    def _listen(self) -> None:
        """A rank hears of findings when it sends records, and one that waits in a collective sends none."""
        while self.recorder.is_open and not self._cause:
            if self.recorder.settings[HALT]:
                self.recorder.await_findings(_ANY_STEP)
            time.sleep(_LISTENING_PERIOD_S)
        if self._cause:
            self._end_if_stuck()

    def new_findings(self, findings: list[Finding]) -> None:
        identity = self.recorder.identity
        if not identity or not self.recorder.settings[HALT]:
            return
        # An earlier attempt's finding is what this one has resumed from.
        critical = (one for one in findings if one.severity == "critical" and one.attempt == identity.attempt)
        self._cause = self._cause or next(critical, None)

    def phase_begin(self, name: str) -> None:
        if name in (DATA, FORWARD, BACKWARD, OPTIMIZER):
            self._stop_if_due()

    def phase_end(self, name: str) -> None:
        """Also reached when a collective has failed because a peer halted."""
        if name in (FORWARD, BACKWARD):
            self._stop_if_due()

    def step_end(self, step: Step) -> None:
        self._step_s = (time.time_ns() - step.start_ns) / 1e9

    def step_begin(self, step: Step) -> None:
        self._stop_if_due()

    def before_save(self) -> None:
        if self.recorder.settings[HALT] and not self._cause:
            self.new_findings(self._check())
        if self._cause:
            self._stop("; the save was not made")

    def _check(self) -> list[Finding]:
        recorder, step = self.recorder, self.recorder.step
        # On another thread, or inside an update, the weights could be read while they change.
        if not self._saves.on_training_thread or recorder.in_phase(OPTIMIZER):
            return recorder.await_findings()
        # A checkpoint of many files is checked once.
        if self._last_check == (step, step.updated):
            return []
        self._last_check = step, step.updated
        number = step.number + step.updated
        record_weights_and_state(recorder, number, WEIGHT_SAVED, STATE_BEFORE)
        recorder.emit(CheckBeforeSave(step=number))
        recorder.coverage.count("checks before a save")
        began_s = time.monotonic()
        findings = recorder.await_findings(number, _VERDICT_WAIT_S)
        if time.monotonic() - began_s >= _VERDICT_WAIT_S:
            recorder.coverage.skip("the check before some saves", "its verdict did not come in time")
        return findings

    def _stop_if_due(self) -> None:
        if self._cause and self._saves.on_training_thread:
            self._stop()

    def _stop(self, detail: str = "") -> NoReturn:
        if self._say(detail) and (self.recorder.rank.placement.world_size or 1) > 1:
            time.sleep(_PEER_WAIT_S)
        raise SystemExit(EXIT_STATUS)

    def _say(self, detail: str) -> bool:
        """Returns whether this is the first time."""
        if self._has_said or not self._cause:
            return False
        self._has_said = True
        rank, cause = self.recorder.rank.placement.rank or 0, self._cause
        when = "" if cause.step is None else f" of step {cause.step}"
        guard.say(
            f"rankwatch: halting rank {rank} at step {self.recorder.step.number} after the critical "
            f"{cause.kind}{when} (RANKWATCH_HALT){detail}"
        )
        return True

    def _end_if_stuck(self) -> None:
        began_s, patience_s = time.monotonic(), max(_LEAST_PATIENCE_S, _PATIENCE_STEPS * self._step_s)
        while time.monotonic() - began_s < (_PATIENCE_WHILE_SAVING_S if self._saves.open else patience_s):
            time.sleep(_LISTENING_PERIOD_S)
        self._say("; it did not reach its next step")
        self.recorder.close()
        os._exit(EXIT_STATUS)
