"""`rankwatch checkpoint`: verify, seal, latest, list and compare."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from rankwatch_agent.cli.common import JsonOption, print_json
from rankwatch_agent.errors import CommandError

command = typer.Typer(
    rich_markup_mode=None,
    help="""Verify, seal, choose and compare checkpoints, on a local path or at a URL such as s3://.

    It needs no framework and executes no pickle.

    Example: rankwatch checkpoint verify checkpoints/step_200
    """,
)

_PathArgument = Annotated[
    str, typer.Argument(metavar="PATH", help="A checkpoint: a file, a folder or a URL.")
]
_QuickOption = Annotated[bool, typer.Option("--quick", help="Read only headers and sizes.")]


class Algorithm(str, enum.Enum):
    xxh3_128 = "xxh3_128"
    sha256 = "sha256"
    crc32c = "crc32c"


@command.command()
def verify(
    path: _PathArgument,
    quick: _QuickOption = False,
    manifest: Annotated[
        str | None, typer.Option(metavar="FILE", help="Check against this manifest, of rankwatch or denpex.")
    ] = None,
    node_local: Annotated[
        bool, typer.Option("--node-local", help="Each node keeps its own ranks' files: others may be absent.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check that a checkpoint is complete and its content is right.

    Exits 0 for valid or unverified, and 1 for in_progress, incomplete or corrupt.

    Example: rankwatch checkpoint verify s3://bucket/run/step_200 --json
    """
    from rankwatch import checkpoint
    from rankwatch_agent.cli import checkpoint_output as output

    with output.working("verifying") as progress:
        report = checkpoint.verify(
            path, quick=quick, manifest=manifest, node_local=node_local, progress=progress
        )
    if as_json:
        print_json(report.to_json())
    else:
        output.print_report(report, quick)
    raise typer.Exit(int(not report.ok))


@command.command()
def seal(
    path: _PathArgument,
    algorithm: Annotated[
        Algorithm, typer.Option("--hash", case_sensitive=False, help="The hash of each file.")
    ] = Algorithm.xxh3_128,
    replace: Annotated[
        bool, typer.Option("--replace", help="It was changed on purpose since an earlier seal.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Verify a checkpoint, then write a manifest of its hashes and a commit marker beside it.

    Exits 1, and writes nothing, if the checkpoint fails.

    Example: rankwatch checkpoint seal checkpoints/step_200 --hash sha256
    """
    from rankwatch import checkpoint
    from rankwatch_agent.cli import checkpoint_output as output

    with output.working("sealing") as progress:
        report = checkpoint.seal(path, algorithm=algorithm.value, replace=replace, progress=progress)
    if as_json:
        print_json(report.to_json())
    else:
        output.print_sealed(report, algorithm.value)
    raise typer.Exit(int(not report.ok))


@command.command()
def latest(
    parent: Annotated[str, typer.Argument(metavar="PARENT", help="The folder that holds the checkpoints.")],
    run: Annotated[
        Path | None,
        typer.Option(
            "--run", metavar="RUN", help="Also pass over the saves that may hold this run's critical faults."
        ),
    ] = None,
    training: Annotated[
        int | None,
        typer.Option(metavar="N", help="With --run: take only a save of this training, as of a sweep."),
    ] = None,
    quick: _QuickOption = False,
    as_json: JsonOption = False,
) -> None:
    """Print the path of the newest checkpoint that can be resumed. Exits 1 if there is none.

    Why newer ones were passed over goes to stderr.

    Example: python train.py --resume "$(rankwatch checkpoint latest checkpoints --run rankwatch-runs)"
    """
    from rankwatch import checkpoint
    from rankwatch_agent.analysis.saves import Veto
    from rankwatch_agent.cli import checkpoint_output as output
    from rankwatch_agent.store.run_folder import open_run

    if training is not None and run is None:
        raise CommandError("--training needs --run")
    veto = Veto(open_run(run), training) if run else None
    with output.working("verifying") as progress:
        try:
            found = checkpoint.latest(parent, quick=quick, reject=veto, progress=progress)
        except checkpoint.CheckpointError as error:
            if veto and (unseen := veto.out_of_sight()):
                raise checkpoint.CheckpointError(f"{error}; {unseen}") from error
            raise
    if veto and found.path is None and (unseen := veto.out_of_sight()):
        found.warnings.append(unseen)
    if as_json:
        print_json(found.to_json())
    else:
        output.print_latest(found, parent)
    raise typer.Exit(int(found.path is None))


@command.command("list")
def list_(
    run: Annotated[Path, typer.Option("--run", metavar="RUN", help="A run folder, or its parent.")],
    as_json: JsonOption = False,
) -> None:
    """List the saves of weights that a run made, and say of each whether it is good, spoilt or in doubt.

    Example: rankwatch checkpoint list --run rankwatch-runs
    """
    from rankwatch_agent.analysis.saves import list_saves
    from rankwatch_agent.cli import checkpoint_output as output
    from rankwatch_agent.store.run_folder import open_run

    saves = [save for save in list_saves(open_run(run)) if save.holds_weights]
    if as_json:
        print_json([save.to_json() for save in saves])
    else:
        output.print_saves(saves)


@command.command()
def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A checkpoint.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, of any format or parallel layout.")],
    tolerance: Annotated[
        float, typer.Option(help="The largest difference of an element that does not count.")
    ] = 0.0,
    show_all: Annotated[
        bool, typer.Option("--all", help="Also list the tensors that are identical.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Compare two checkpoints tensor by tensor. Exits 1 if they differ beyond the tolerance.

    Example: rankwatch checkpoint compare tp2/iter_0000100 tp4/iter_0000100 --tolerance 1e-6
    """
    from rankwatch import checkpoint
    from rankwatch_agent.cli import checkpoint_output as output

    with output.working("comparing", in_bytes=False) as progress:
        comparison = checkpoint.compare(a, b, tolerance=tolerance, progress=progress)
    if as_json:
        print_json(comparison.to_json())
    else:
        output.print_comparison(comparison, show_all)
    raise typer.Exit(int(comparison.differs))
