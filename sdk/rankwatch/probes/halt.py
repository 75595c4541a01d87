"""Stops the job after a critical finding, before it can overwrite a good checkpoint."""

import atexit
import os
import threading
import time
from typing import NoReturn

from rankwatch.probes.saves import saves
from rankwatch.probes.weights import record_weights_and_state
from rankwatch.safety import guard
from rankwatch.schema.agent import HALTED
from rankwatch.schema.findings import Finding
from rankwatch.schema.integrity import CheckBeforeSave
from rankwatch.schema.records import Event
from rankwatch.schema.steps import BACKWARD, COMPILED, DATA, FORWARD, OPTIMIZER
from rankwatch.schema.tensors import STATE_BEFORE, WEIGHT_SAVED
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.halt import CRITICAL, HALT, HANG

EXIT_STATUS = 65
_LISTENING_PERIOD_S = 0.4
_ANY_STEP = -1
_VERDICT_WAIT_S = 5.0
_FLUSH_S = 1.0
_CLOSING_S = 30.0
# Time for the peers to hear of the finding too, before this rank's exit breaks their collectives.
_PEER_WAIT_S = 3.0
# A rank that waits for a peer which has halted never reaches its next step, and is ended from outside.
_LEAST_PATIENCE_S = 10.0
_PATIENCE_STEPS = 3
# Ending a rank while it saves would leave half a checkpoint.
_PATIENCE_WHILE_SAVING_S = 600.0
# A hang ends the job when it has lasted this many times as long as when it was reported.
_HANG_PATIENCE = 3
_IN_STEP = (DATA, FORWARD, BACKWARD, OPTIMIZER)


class Halt(Probe):
    """It leaves through SystemExit, so `finally` blocks run, and any save in them is refused as well."""

    name = "halt"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._cause: Finding | None = None
        self._hang: Finding | None = None
        self._moved_s = time.monotonic()
        self._stepped_ns = 0
        self._has_said = self._is_closing = False
        self._saves = saves(recorder)
        self._step_s = 0.0
        self._last_check: tuple[Step, bool] | None = None
        listen = guard.guarded(self.part)(self._listen)
        self._listener = threading.Thread(target=listen, name="rankwatch-halt", daemon=True)
        self._listener.start()
        atexit.register(self._let_listener_finish)

    def _listen(self) -> None:
        """A rank hears of findings when it sends records, and one that waits in a collective sends none."""
        while self.recorder.is_open and not self._is_due():
            if self.recorder.settings[HALT]:
                self.recorder.await_findings(_ANY_STEP)
            time.sleep(_LISTENING_PERIOD_S)
        if self._cause and self._cause.kind == HANG:
            self._end(f"; it has stood still for {time.monotonic() - self._moved_s:.0f} s")
        elif self._cause:
            self._end_if_stuck()

    def _is_due(self) -> bool:
        """The training thread asks too, since a peer's halt can break its collective at any moment."""
        if not self._cause and (hang := self._hang) and self._is_still_hung(hang):
            self._cause = hang
        return self._cause is not None

    def _halts_on(self, cause: str) -> bool:
        return cause in (self.recorder.settings[HALT] or ())

    def _is_still_hung(self, hang: Finding) -> bool:
        if self._stepped_ns > hang.time_ns or not self._halts_on(HANG) or not self.recorder.is_open:
            return False
        patience_s = max(_LEAST_PATIENCE_S, _HANG_PATIENCE * hang.evidence.get("idle_seconds", 0.0))
        if self._saves.open:
            patience_s = max(patience_s, _PATIENCE_WHILE_SAVING_S)
        return time.monotonic() - self._moved_s > patience_s

    def new_findings(self, findings: list[Finding]) -> None:
        identity = self.recorder.identity
        for finding in findings:
            # An earlier attempt's finding is what this one has resumed from.
            if not identity or finding.attempt != identity.attempt:
                continue
            if finding.kind == HANG:
                if _is_unmeant(finding):
                    # All ranks count from when the last of them stopped, so that they leave together.
                    stopped_s = time.monotonic() - finding.evidence.get("idle_seconds", 0.0)
                    self._moved_s, self._hang = max(self._moved_s, stopped_s), finding
            elif finding.severity == "critical" and self._halts_on(CRITICAL):
                self._cause = self._cause or finding

    def phase_begin(self, name: str) -> None:
        self._moved_s = time.monotonic()
        if name in _IN_STEP:
            self._stop_if_due()

    def phase_end(self, name: str) -> None:
        """Also reached when a collective has failed because a peer halted."""
        if name in (FORWARD, BACKWARD):
            self._stop_if_due()

    def step_end(self, step: Step) -> None:
        self._stepped_ns, self._moved_s = time.time_ns(), time.monotonic()
        self._step_s = (self._stepped_ns - step.start_ns) / 1e9

    def step_begin(self, step: Step) -> None:
        self._stop_if_due()

    def before_save(self) -> None:
        if self._halts_on(CRITICAL) and not self._cause:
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
        if self._is_due() and self._saves.on_training_thread:
            self._stop()

    def _stop(self, detail: str = "") -> NoReturn:
        if self._say(detail):
            self._wait_for_peers()
        raise SystemExit(EXIT_STATUS)

    def _wait_for_peers(self) -> None:
        if (self.recorder.rank.placement.world_size or 1) > 1:
            time.sleep(_PEER_WAIT_S)

    def _say(self, detail: str) -> bool:
        """Returns whether this is the first time."""
        if self._has_said or not self._cause:
            return False
        self._has_said = True
        rank, cause = self.recorder.rank.placement.rank or 0, self._cause
        when = "" if cause.step is None else f" of step {cause.step}"
        guard.say(
            f"rankwatch: halting rank {rank} at step {self.recorder.step.number} after the {cause.severity} "
            f"{cause.kind}{when} (RANKWATCH_HALT){detail}"
        )
        about = {"rankwatch.finding.id": cause.id, "rankwatch.finding.kind": cause.kind}
        step = self.recorder.step.number
        self.recorder.emit(Event(name=HALTED, time_ns=time.time_ns(), step=step, attributes={**about}))
        # Delivered now: the launcher kills this rank as soon as a peer has left.
        self.recorder.await_findings(_ANY_STEP, _FLUSH_S)
        return True

    def _end_if_stuck(self) -> None:
        began_s, patience_s = time.monotonic(), max(_LEAST_PATIENCE_S, _PATIENCE_STEPS * self._step_s)
        while time.monotonic() - began_s < (_PATIENCE_WHILE_SAVING_S if self._saves.open else patience_s):
            time.sleep(_LISTENING_PERIOD_S)
        self._end("; it did not reach its next step")

    def _end(self, detail: str) -> NoReturn:
        if self._say(detail) and self._cause and self._cause.kind == HANG:
            self._wait_for_peers()
        self._is_closing = True
        self.recorder.close()
        os._exit(EXIT_STATUS)

    def _let_listener_finish(self) -> None:
        """A closed recorder calls no probe, so a collective that fails now would set the exit status."""
        if self._is_closing:
            self._listener.join(_CLOSING_S)


def _is_unmeant(hang: Finding) -> bool:
    """A warning may be about work between steps, such as an evaluation or an upload, which may take hours."""
    return hang.severity == "critical" or (
        hang.severity == "warning"
        and all(
            group["state"] == "waiting"
            or (group["phase"] in (*_IN_STEP, COMPILED) and group["state"] != "moving")
            for group in hang.evidence.get("groups", ())
        )
    )
