"""`rankwatch export` on made-up runs: how files are split and named, and what it refuses."""

import csv

import numpy as np
import pytest

from rankwatch.schema.monitors import MonitorPlan
from rankwatch.schema.records import Source
from rankwatch.schema.tensors import TensorInfo, TensorNames, TensorTable
from rankwatch.tensors import measure
from rankwatch_agent.cli.commands.export import command
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.synthetic import write_run

NAMES = ["=cmd|' /C calc'!A0", "1.10", 'größe, "quoted"\nnext', "all_nan"]


@pytest.fixture
def run(tmp_path):
    def records(rank):
        yield TensorNames(first=0, tensors=[TensorInfo(name, "float32", (2,)) for name in NAMES])
        yield MonitorPlan(statistics={"parameter_before": ["norm"]})
        stats = measure([np.array([-3.0, 4.0])] * 3 + [np.full(2, np.nan)]).stats().tobytes()
        for step in range(5):
            for scope in ("gradient", "parameter_before"):
                ids = np.arange(4, dtype="<u4").tobytes()
                yield TensorTable(step=step, scope=scope, time_ns=0, packed_ids=ids, packed_stats=stats)

    pairs = [(Source("run", 0, rank, "node-a"), record) for rank in (0, 1) for record in records(rank)]
    return write_run(tmp_path / "run", pairs)


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_names_stay_text_and_figures_stay_numbers(run, tmp_path):
    command(run, tmp_path / "out")

    rows = read(tmp_path / "out" / "rank1.csv")
    assert [row["tensor"] for row in rows[:4]] == [f"'{NAMES[0]}", "'1.10", NAMES[2], "all_nan"]
    assert (rows[0]["min"], rows[0]["norm"]) == ("-3.0", "5.0")
    assert (rows[3]["min"], rows[3]["nans"]) == ("", "2")
    assert (rows[4]["scope"], rows[4]["min"], rows[4]["norm"]) == ("parameter_before", "", "5.0")


def test_files_are_split_by_steps_and_a_second_export_replaces_them(run, tmp_path):
    for _ in range(2):
        command(run, tmp_path / "out", steps_per_file=3, scope=["Gradient"])

    steps = {
        path.name: [row["step"] for row in read(path)][::4] for path in (tmp_path / "out").glob("rank0*")
    }
    assert steps == {"rank0_steps0-2.csv": ["0", "1", "2"], "rank0_steps3-5.csv": ["3", "4"]}


def test_what_cannot_be_done_is_refused_by_name_and_overwrites_nothing(run, tmp_path):
    command(run, tmp_path / "out")
    earlier = (tmp_path / "out" / "rank0.csv").read_text()

    with pytest.raises(CommandError, match="no scope 'gradients'; it has gradient, parameter_before"):
        command(run, tmp_path / "out", scope=["parameter_before", "gradients"])
    with pytest.raises(CommandError, match="is a file"):
        command(run, tmp_path / "out" / "rank0.csv")
    with pytest.raises(CommandError, match="Not a directory"):
        command(run, tmp_path / "out" / "rank0.csv" / "below")
    assert (tmp_path / "out" / "rank0.csv").read_text() == earlier
