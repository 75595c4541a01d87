"""Lets one agent call about an incident, where several find it or one replaces another."""

import contextlib
import hashlib
import itertools
from pathlib import Path

import msgspec

from rankwatch.safety.scratch import scratch_file
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Source
from rankwatch_agent.forward.blame import signature

CLAIM_PREFIX = ".call-"
# Agents that judge one incident apart do so within this time. Later it is a new job under the same name.
_SAME_INCIDENT_NS = 120 * 10**9


class _Claim(msgspec.Struct):
    finding: str
    node: str
    step: int
    time_ns: int

    def covers(self, other: "_Claim") -> bool:
        # Agents that have lost their gateway name other suspects, and may be one step apart.
        is_alike = self.node != other.node and abs(self.step - other.step) <= 1
        is_recent = abs(self.time_ns - other.time_ns) < _SAME_INCIDENT_NS
        return is_recent and (self.finding == other.finding or is_alike)


def claim(run_folder: Path, source: Source, finding: Finding, faulty_hosts: list[str]) -> bool:
    """False when an agent has already called about it. A folder that cannot be written stops no call."""
    evidence = finding.evidence
    topic = [evidence.get(key) for key in ("rule", "resource")]
    # Two nodes that fail together are two incidents, and both must be drained.
    stem = CLAIM_PREFIX + _hash(
        source.attempt, finding.training, finding.kind, finding.severity, topic, faulty_hosts
    )
    mine = _Claim(finding.id, source.node, finding.step or 0, finding.time_ns)
    with contextlib.suppress(OSError), scratch_file(run_folder) as draft:
        draft.write(msgspec.json.encode(mine))
        draft.flush()
        for number in itertools.count():
            path = run_folder / f"{stem}-{number}"
            try:
                # A hard link appears together with its content, on NFS too.
                path.hardlink_to(draft.name)
                break
            except FileExistsError:
                with contextlib.suppress(msgspec.DecodeError):
                    if msgspec.json.decode(path.read_bytes(), type=_Claim).covers(mine):
                        return False
    return True


def note_suspect(run_folder: Path, finding: Finding) -> None:
    with contextlib.suppress(OSError):
        name = f"{CLAIM_PREFIX}{_hash(signature(finding))}-{_hash(finding.hosts, finding.ranks)}"
        (run_folder / name).touch(0o600)


def has_other_suspects(run_folder: Path, finding: Finding) -> bool:
    """Another rank, or another node after a restart, has met the very same fault."""
    alike = run_folder.glob(f"{CLAIM_PREFIX}{_hash(signature(finding))}-*")
    return signature(finding) is not None and len(list(alike)) > 1


def _hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
