"""Tells the user's own systems of a finding: which findings, how often, and in what words."""

import contextlib
import html
import json
import logging
import queue
import shutil
import threading
import time
from collections import Counter, OrderedDict
from pathlib import Path

from rankwatch.safety.scratch import private_folder
from rankwatch.schema.findings import Finding, printable
from rankwatch.schema.records import Source
from rankwatch.settings.agent import DRAIN_SECONDS
from rankwatch.settings.core import DIR
from rankwatch.settings.hooks import ON_FINDING, WEBHOOK
from rankwatch.settings.load import Settings
from rankwatch_agent.forward.blame import signature, weight
from rankwatch_agent.forward.claims import claim, has_other_suspects, note_suspect
from rankwatch_agent.forward.hooks import Program, Webhook
from rankwatch_agent.forward.outbox import Outbox

# For each run, kind and severity, so that a flood of one sort hides no other.
MAX_CALLS = 5
PERIOD_S = 600.0
# A fault of the job strikes all ranks at once. Their agents get this long to say so, before one is blamed.
HOLD_S = 1.0
# Only hooks get it: it says nothing of the training.
PAUSED_KIND = "forwarding_paused"
_MAX_WAITING = 10_000
_REMEMBERED = 50_000
# Slack refuses a section of over 3,000 characters.
_SECTION_CHARS = 2900

_Item = tuple[Source, Finding]

_log = logging.getLogger(__name__)


class Notifier:
    """One for each agent."""

    def __init__(self, settings: Settings) -> None:
        self._drain_s = settings[DRAIN_SECONDS]
        self._hooks: list[Webhook | Program] = []
        if url := settings[WEBHOOK]:
            self._hooks.append(Webhook(url))
        if command := settings[ON_FINDING]:
            self._hooks.append(Program(command))
            if not shutil.which(command[0]):
                _log.warning("%s: %s is not a program that can be run", ON_FINDING.variable, command[0])
        if not self._hooks:
            return
        self._folder = Path(settings[DIR]).expanduser().absolute()
        self._outboxes = [Outbox(hook, self._folder) for hook in self._hooks]
        self._announced: OrderedDict[tuple[object, ...], None] = OrderedDict()
        self._last_s = self._period_s = time.monotonic()
        self._calls: Counter[tuple[object, ...]] = Counter()
        self._left_out: Counter[str] = Counter()
        self._waiting: queue.Queue[_Item | None] = queue.Queue()
        self._thread = threading.Thread(target=self._work, name="notifier", daemon=True)
        self._thread.start()

    def announce(self, source: Source, finding: Finding) -> None:
        """On the pipeline's thread, whenever a finding that this agent made is new or has changed."""
        # New symptoms are no news, but a warning that has become critical is, and a tie that has been broken.
        is_proof = weight(finding) == "proof"
        key = (source.run, source.attempt, finding.id, finding.time_ns, finding.severity, is_proof)
        if finding.severity != "info":
            self._queue(key, source, finding)

    def announce_pause(self, source: Source, destination: str) -> None:
        """A backend that has refused the agent from the start knows nothing of it, and can raise no alert."""
        finding = Finding(
            kind=PAUSED_KIND,
            severity="warning",
            message=(
                f"{destination} refuses the agent on {source.node}, so it gets no telemetry and raises no "
                "alert. The data is kept: correct the address or credentials, then run `rankwatch flush`."
            ),
            id=f"{PAUSED_KIND} {destination}",
            time_ns=time.time_ns(),
            attempt=source.attempt,
        )
        self._queue((source.run, source.attempt, finding.id), source, finding)

    def _queue(self, key: tuple[object, ...], source: Source, finding: Finding) -> None:
        if not self._hooks or key in self._announced:
            return
        self._announced[key] = None
        if len(self._announced) > _REMEMBERED:
            self._announced.popitem(last=False)
        self._last_s = time.monotonic()
        if self._waiting.qsize() < _MAX_WAITING:
            self._waiting.put((source, finding))
        else:
            self._left_out[source.run] += 1

    def close(self) -> None:
        """The agent is about to exit. The time that it has spent on its backends counts for this wait too."""
        if self._hooks:
            deadline_s = max(self._last_s + self._drain_s, time.monotonic() + min(self._drain_s, 2 * HOLD_S))
            self._waiting.put(None)
            self._thread.join(deadline_s - time.monotonic())
            for outbox in self._outboxes:
                outbox.close(deadline_s)

    def _work(self) -> None:
        is_open = True
        while is_open:
            items = [self._waiting.get()]
            try:
                items += self._take_waiting()
                if self._note_suspects(items):
                    time.sleep(HOLD_S)
                    items += self._take_waiting()
                    self._note_suspects(items)
                for item in filter(None, items):
                    self._call(*item)
            except Exception:
                _log.exception("a call about a finding met an error of the agent's own")
            is_open = None not in items

    def _take_waiting(self) -> list[_Item | None]:
        return [self._waiting.get() for _ in range(self._waiting.qsize())]

    def _note_suspects(self, items: list[_Item | None]) -> bool:
        proofs = [item for item in items if item and weight(item[1]) == "proof" and signature(item[1])]
        for source, finding in proofs:
            note_suspect(self._run_folder(source.run), finding)
        return bool(proofs)

    def _call(self, source: Source, finding: Finding) -> None:
        if time.monotonic() - self._period_s >= PERIOD_S:
            self._period_s, self._calls = time.monotonic(), Counter()
        folder = self._run_folder(source.run)
        faulty = (
            finding.hosts if weight(finding) == "proof" and not has_other_suspects(folder, finding) else []
        )
        sort = (source.run, finding.kind, finding.severity, *faulty)
        if self._calls[sort] >= MAX_CALLS:
            self._left_out[source.run] += 1
            _log.warning("hooks get no more %s findings for a while; the run folder has all", finding.kind)
        elif claim(folder, source, finding, faulty):
            self._calls[sort] += 1
            body = _body(source, finding, faulty, self._left_out.pop(source.run, 0))
            for outbox in self._outboxes:
                outbox.add(body)

    def _run_folder(self, run: str) -> Path:
        with contextlib.suppress(OSError):
            if (instead := private_folder() / "runs" / run).is_dir():
                return instead
        return self._folder / run


def _body(source: Source, finding: Finding, faulty_hosts: list[str], left_out: int) -> bytes:
    message = printable(finding.message)
    title = f"{finding.severity} {finding.kind} in run {source.run}"
    # In Slack, <!channel> in a tensor's name would wake everyone.
    lines = [html.escape(line, quote=False) for line in (title, message)]
    fields = {
        **finding.to_json(),
        "id": finding.id,
        "run": source.run,
        "faulty_hosts": faulty_hosts,
        "left_out": left_out,
        "text": lines[1],
        "mrkdwn": False,
        "blocks": [
            {"type": "section", "text": {"type": "plain_text", "text": line[:_SECTION_CHARS], "emoji": False}}
            for line in lines
        ],
    }
    return f"{json.dumps(fields, allow_nan=False)}\n".encode()
