"""What a node's agent and the gateway say to each other, in MessagePack. Fields are only ever added."""

from collections.abc import Collection

import msgspec

from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Source
from rankwatch.schema.tensors import WEIGHT_BEFORE, Replicas, TensorInfo

DIGEST_PATH = "/rankwatch/v1/digest"


class Vote(msgspec.Struct, array_like=True):
    """A ReplicaReport for all of a node's ranks that agree, with keys in place of its bulk."""

    step: int
    final: bool
    replicas: Replicas
    ranks: list[int]
    layout: bytes
    packed_fingerprints: bytes
    training: int = 0
    scope: str = WEIGHT_BEFORE
    # The key of its fingerprints and norms. The first release sent the fingerprints themselves, above.
    content: bytes = b""


class Digest(msgspec.Struct, omit_defaults=True):
    source: Source
    # Names one life of the node's agent. Each counts its digests up from 1, and may send one twice.
    sender: str
    sequence: int
    # The gateway that this node has introduced itself to. Empty in an introduction.
    known_gateway: str = ""
    # Packed batches: the records that detectors compare across ranks.
    batches: list[bytes] = []
    # Key -> encoded list of TensorInfo. These and `contents` are sent only when the gateway asks.
    layouts: dict[bytes, bytes] = {}
    votes: list[Vote] = []
    findings: list[Finding] = []
    # The node has sent all its votes and findings up to this step.
    settled_step: int = -1
    # The node's ranks are gone, and this is all of their data.
    finished: bool = False
    findings_revision: str = ""
    # The training that `settled_step` counts in. Of the others, the node has sent all that it has.
    training: int = 0
    # Key -> fingerprints and norms.
    contents: dict[bytes, tuple[bytes, bytes]] = {}
    # The hashes of environments that the node would export.
    snapshots: list[str] = []


class DigestReply(msgspec.Struct, omit_defaults=True):
    # Names one life of the gateway. If the digest knew another, it was not taken.
    gateway: str
    settled_step: int = -1
    # The longest check interval that any rank of the job asks for.
    interval: int = 1
    findings_revision: str = ""
    # All of the attempt's findings, when the node's revision is not the current one.
    findings: list[Finding] = []
    # Ids of the findings that this node must print.
    to_print: list[str] = []
    # The replica groups whose per-tensor metrics this node exports.
    speaks_for: list[Replicas] = []
    # The gateway has given its last verdict.
    finished: bool = False
    # The digest's training, in which `settled_step` counts.
    training: int = 0
    # The layouts and contents that the gateway lacks. If there are any, the digest was not taken.
    missing: list[bytes] = []
    # False from a gateway of the first release, which needs every vote in full.
    asks: bool = False
    # The least time between a node's digests, unless it is in a hurry.
    period_s: float = 0.0
    # For each of the digest's snapshots, the node that exports it.
    snapshot_exporters: dict[str, str] = {}


def abridged(digest: Digest, asked: Collection[bytes] = ()) -> Digest:
    """Replicas agree, so all nodes hold the same bulk and the gateway needs it from one."""
    return msgspec.structs.replace(
        digest,
        layouts={key: value for key, value in digest.layouts.items() if key in asked},
        contents={key: value for key, value in digest.contents.items() if key in asked},
    )


def in_full(digest: Digest) -> Digest:
    """For a gateway of the first release, which would take any vote for one on weights."""
    votes = [
        msgspec.structs.replace(vote, packed_fingerprints=digest.contents[vote.content][0])
        for vote in digest.votes
        if vote.scope == WEIGHT_BEFORE
    ]
    return msgspec.structs.replace(digest, votes=votes, contents={})


layout_decoder = msgspec.msgpack.Decoder(list[TensorInfo])
