"""Seeded damage to every format: always a verdict, never a traceback, and never `valid` for wrong bytes."""

import contextlib
import io
import pickle
import pickletools
import random
import struct
import tracemalloc
import zipfile

import pytest
import torch

from rankwatch.checkpoint import CheckpointError, compare, seal, verify
from rankwatch.checkpoint.formats import pickles
from rig import megatron_trees
from rig.checkpoint_samples import WRITERS, files_of, write

pytestmark = pytest.mark.filterwarnings("ignore:invalid escape sequence")

ROUNDS = 120
SMALL = {
    "a.weight": torch.arange(6.0).reshape(2, 3),
    "a.bias": torch.ones(2).half(),
    "steps": torch.tensor(7),
}
OPCODES = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes]


def damaged(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at, length = chance.randrange(len(content) or 1), chance.choice([1, 2, 4, 8, 64])
        match chance.randrange(7):
            case 0:
                del content[at:]
            case 1:
                del content[at : at + length]
            case 2:
                content[at:at] = chance.randbytes(length)
            case 3:
                content[at : at + length] = chance.choice([b"\0", b"\xff", b"\x7f"]) * len(
                    content[at : at + length]
                )
            case 4:
                content[at : at + 1] = chance.choice([*OPCODES, b"9", b"-", b"[", b'"'])
            case _ if content:
                content[at] ^= 1 << chance.randrange(8)
    return bytes(content)


def sample(kind, folder):
    if kind == "megatron":
        # Without CRCs, damage reaches the pickle's reader.
        torch.serialization.set_crc32_options(False)
        try:
            return megatron_trees.save(folder, megatron_trees.whole_model(layers=1), tp=2).parent
        finally:
            torch.serialization.set_crc32_options(True)
    return write(kind, folder, SMALL)


def rounds(path, seed):
    """Damages one file at a time, and puts it back."""
    chance, originals = random.Random(seed), {file: file.read_bytes() for file in files_of(path)}
    for _ in range(ROUNDS):
        file = chance.choice(list(originals))
        file.write_bytes(damaged(originals[file], chance))
        if file.read_bytes() != originals[file]:
            yield file
        file.write_bytes(originals[file])


@pytest.mark.parametrize("kind", [*WRITERS, "megatron"])
def test_damage_gets_a_verdict(tmp_path, kind):
    path, intact = sample(kind, tmp_path / "damaged"), sample(kind, tmp_path / "intact")
    verdicts = set()
    for file in rounds(path, seed=kind):
        report = verify(path)
        verdicts.add(report.verdict)
        assert bool(report.problems) != report.ok
        with contextlib.suppress(CheckpointError):
            identical = compare(intact, path).identical
            # The metadata of a distributed checkpoint has no checksum.
            assert identical or report.verdict != "valid" or file.name == ".metadata"
    assert {"incomplete", "corrupt"} <= verdicts


@pytest.mark.parametrize("kind", ["legacy torch", "sharded", "dcp"])
def test_no_damage_passes_a_seal(tmp_path, kind):
    path = sample(kind, tmp_path)
    seal(path)
    for file in rounds(path, seed=f"sealed {kind}"):
        with contextlib.suppress(CheckpointError):
            # The marker's time and owners are notes, which nothing is checked against.
            assert not verify(path).ok or file.name == "rankwatch-commit.json"


def archive_of(content, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", content)
        archive.writestr("model/version", "3")
    return path


def doubling(levels):
    value = []
    for _ in range(levels):
        value = [value, value]
    return pickle.dumps(value)


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x04\x8e" + struct.pack("<Q", 2**40) + b".",
        b"\x80\x05\x96" + struct.pack("<Q", 2**62) + b".",
        b"\x80\x02Nr" + struct.pack("<I", 2**32 - 1) + b".",
        b"\x80\x02})" + b"\x85" * 30_000 + b"Ns.",
        b"\x80\x02}\x8b" + struct.pack("<I", 9000) + b"\x01" * 9000 + b"Ns.",
        doubling(60),
    ],
    ids=[
        "huge bytes",
        "huge bytearray",
        "huge memo index",
        "deeply nested key",
        "huge number as key",
        "2**60 paths",
    ],
)
def test_memory_stays_bounded_whatever_a_pickle_claims(tmp_path, content):
    path = archive_of(content, tmp_path / "model.pt")
    tracemalloc.start()
    try:
        report = verify(path)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert not report.ok


def test_a_view_that_claims_a_trillion_elements_is_not_expanded(tmp_path):
    path = write("torch", tmp_path, {"w": torch.full((1,), torch.nan).expand(2**20, 2**20)})
    assert "claims far more elements" in verify(path).warnings[0].message
    with pytest.raises(CheckpointError, match="claims far more elements"):
        compare(path, path)


def test_a_pickle_past_the_limit_is_still_checked_by_its_crcs(tmp_path, monkeypatch):
    monkeypatch.setattr(pickles, "MAX_OPERATIONS", 20)
    report = verify(write("torch", tmp_path))
    assert report.verdict == "valid" and "not listed" in report.warnings[0].message


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_plain_data_reads_as_the_standard_unpickler_reads_it(protocol):
    chance = random.Random(protocol)

    def value(depth):
        if not depth:
            return chance.choice([None, True, -1, 300, 2**70, 0.5, "", "naïve\n", ()])
        items = [value(chance.randrange(depth)) for _ in range(chance.randrange(5))]
        return chance.choice([items, tuple(items), dict(enumerate(items)), [items, items]])

    for original in (value(4) for _ in range(100)):
        assert pickles.read_pickle(io.BytesIO(pickle.dumps(original, protocol))) == original
