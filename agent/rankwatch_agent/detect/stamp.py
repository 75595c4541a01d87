"""Completes a detector's finding with what is the same for every kind."""

import hashlib
import re

import msgspec

from rankwatch.schema.findings import Finding
from rankwatch.settings.ignore import IGNORE
from rankwatch_agent.detect.job import Job


def stamped(finding: Finding, job: Job, attempt: int, training: int) -> Finding:
    ignored = not {finding.kind, f"{finding.kind}.{finding.evidence.get('rule')}"}.isdisjoint(
        job.settings[IGNORE]
    )
    suspects = [(rank, job.ranks[rank]) for rank in finding.ranks if rank in job.ranks]
    devices = (job.gpus.get(rank, info.device) for rank, info in suspects)
    return msgspec.structs.replace(
        finding,
        id=_id_of(finding, attempt, training),
        revision=1 if finding.id else 0,
        attempt=attempt,
        training=training,
        severity="info" if ignored else finding.severity,
        evidence={**finding.evidence, "ignored": True} if ignored else finding.evidence,
        message=_message(finding, job, training),
        hosts=finding.hosts or list(dict.fromkeys(info.host for _, info in suspects)),
        devices=finding.devices or list(dict.fromkeys(filter(None, devices))),
    )


def _id_of(finding: Finding, attempt: int, training: int) -> str:
    """From the detector's key or the content, so that an agent that finds the same again adds nothing."""
    own = (finding.id,) if finding.id else (finding.step, finding.ranks, finding.tensor, finding.message)
    content = (attempt, finding.kind, *own, *([training] if training else []))
    return hashlib.blake2b(repr(content).encode(), digest_size=8).hexdigest()


def _message(finding: Finding, job: Job, training: int) -> str:
    step = f"step {finding.step}"
    in_full = f"{step} of training {training}" if training else step
    if finding.step is not None and "transformers" in job.frameworks:
        in_full += f" (the Trainer's step {finding.step + 1})"
    message, found = re.subn(rf"\b{step}\b", in_full, finding.message, count=1)
    return f"training {training}, {message}" if training and not found else message
