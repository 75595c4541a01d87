"""Checkpoints written by the real libraries, and ways to damage them."""

import json
import os
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"stem.weight": (64, 64), "stem.bias": (64,), "fc.weight": (96, 64), "head.weight": (4, 96)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def save_dcp(state, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, storage_writer=dcp.FileSystemWriter(path, sync_files=False, **options), no_dist=True)


def save_without_crcs(state, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, path)
    finally:
        torch.serialization.set_crc32_options(True)


def save_sharded(state, folder):
    """As transformers lays out a model of three shards."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {name: f"model-{min(at, 2) + 1:05}-of-00003.safetensors" for at, name in enumerate(state)}
    for shard in set(weight_map.values()):
        save_file({name: state[name] for name in state if weight_map[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    (folder / "config.json").write_text('{"model_type": "toy"}')


# Format -> (the checkpoint's name, its writer).
WRITERS = {
    "torch": ("model.pt", torch.save),
    "torch without CRCs": ("model.pt", save_without_crcs),
    "legacy torch": (
        "model.pt",
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    ),
    "safetensors": ("model.safetensors", save_file),
    "sharded": ("model", save_sharded),
    "dcp": ("model", save_dcp),
}
WITH_CHECKSUMS = ("torch", "dcp")


def write(kind, folder, state=None):
    name, writer = WRITERS[kind]
    Path(folder).mkdir(parents=True, exist_ok=True)
    writer(weights() if state is None else state, Path(folder) / name)
    return Path(folder) / name


def files_of(path):
    return [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())


def place_of(tensor, path):
    """The file and offset of a tensor's bytes, found by searching for them."""
    needle = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return next((file, at) for file in files_of(path) if (at := file.read_bytes().find(needle)) >= 0)


def overwrite(file, offset, content):
    with open(file, "r+b") as opened:
        opened.seek(offset)
        opened.write(content)


def flip(tensor, path, element=10):
    """The lowest bit of one stored element. Returns the file."""
    file, offset = place_of(tensor, path)
    offset += element * tensor.element_size()
    overwrite(file, offset, bytes([file.read_bytes()[offset] ^ 1]))
    return file


def cut(file, size_bytes):
    os.truncate(file, size_bytes if size_bytes >= 0 else file.stat().st_size + size_bytes)


def only_problem(report):
    (problem,) = report.problems
    return problem
