"""Fingerprints weights and optimizer state after one update and before the next: nothing should change in
between."""

from typing import ClassVar

from rankwatch.schema.steps import STATE, WEIGHTS
from rankwatch.schema.tensors import STATE_AFTER, STATE_BEFORE, WEIGHT_AFTER, WEIGHT_BEFORE
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.tensors.catalogue import Listing

_VOTE = "the replica vote"


class _BetweenUpdates(Probe):
    work: ClassVar[str]
    # The coverage's name for it, and the scopes of its two tables.
    check: ClassVar[str]
    after: ClassVar[str]
    before: ClassVar[str]
    _read_ahead_of = -1

    def after_last_update(self, step: Step) -> None:
        _record(self.recorder, self.work, self.after, step.number)
        self._read_ahead_of = self.recorder.steps_done + 1

    def before_first_update(self, step: Step) -> None:
        recorder = self.recorder
        listing = _record(recorder, self.work, self.before, step.number)
        if listing.infos:
            recorder.coverage.count(self.check, len(listing.infos))
            if self._read_ahead_of == recorder.steps_done and recorder.steps_in_training:
                recorder.coverage.count(f"{self.check} between steps", len(listing.infos))
        self._account(listing)

    def _account(self, listing: Listing) -> None:
        raise NotImplementedError


class Weights(_BetweenUpdates):
    name, work, check = "weight", WEIGHTS, "weights"
    after, before = WEIGHT_AFTER, WEIGHT_BEFORE

    def _account(self, listing: Listing) -> None:
        coverage = self.recorder.coverage
        if listing.replicated:
            coverage.count("replica fingerprints", listing.replicated)
        elif not listing.infos:
            coverage.miss(self.check, "no model was found; name it with rankwatch.watch")
        elif (self.recorder.rank.placement.world_size or 1) > 1:
            coverage.skip(_VOTE, "no weight is known to be the same on another rank")


class OptimizerState(_BetweenUpdates):
    name, work, check = "optimizer state", STATE, "optimizer state"
    after, before = STATE_AFTER, STATE_BEFORE

    def _account(self, listing: Listing) -> None:
        if not listing.infos:
            self.recorder.coverage.miss(self.check, self.recorder.source.why_no_state)


def record_weights_and_state(recorder: Recorder, step: int, weight_scope: str, state_scope: str) -> None:
    _record(recorder, WEIGHTS, weight_scope, step)
    _record(recorder, STATE, state_scope, step)


def _record(recorder: Recorder, work: str, scope: str, step: int) -> Listing:
    source = recorder.source
    listing, measurement = source.read_weights() if work == WEIGHTS else source.read_state()
    recorder.tables.put_listed(scope, step, listing, measurement, with_versions=True)
    return listing
