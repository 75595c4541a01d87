"""`rankwatch balance`: plans pipeline stages from layer costs."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rankwatch_agent.cli.common import JsonOption, console, print_json
from rankwatch_agent.errors import CommandError

if TYPE_CHECKING:
    from rankwatch_agent.balance.costs import Costs
    from rankwatch_agent.balance.timeline import LayerNames

_NO_PROFILE = "has no layer profile of every stage; run two steps or more with RANKWATCH_PROFILE=1"


def _count(flag: str, metavar: str, text: str) -> object:
    return typer.Option(flag, metavar=metavar, min=1, help=text)


def _names(part: str) -> object:
    return typer.Option(
        f"--{part}", metavar="NAME", help=f"In a trace: what the {part}'s events are called. Repeatable."
    )


def command(
    source: Annotated[
        Path | None,
        typer.Argument(
            metavar="RUN|FILE", help="A profiled run, a layer description, a dry-run YAML or a Chrome trace."
        ),
    ] = None,
    stages: Annotated[int | None, _count("--stages", "N", "Pipeline stages. By default the input's.")] = None,
    micro_batches: Annotated[
        int | None, _count("--micro-batches", "M", "Micro-batches in a step. By default the input's.")
    ] = None,
    interleave: Annotated[int, _count("--interleave", "V", "Chunks on each stage.")] = 1,
    memory: Annotated[
        str | None, typer.Option(metavar="LIMIT", help="Memory of a stage: MB, or a size such as 80GB.")
    ] = None,
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="After this long, take the best plan so far.")
    ] = 6.0,
    training_config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A MindFormers training YAML, to estimate what was not measured."),
    ] = None,
    layers: Annotated[
        int | None, _count("--layers", "L", "Plan for this many body layers of the input's mean time.")
    ] = None,
    head: Annotated[list[str] | None, _names("head")] = None,
    body: Annotated[list[str] | None, _names("body")] = None,
    tail: Annotated[list[str] | None, _names("tail")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="Write the frameworks' settings and a drawing there."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Assign layers to pipeline stages and pick their recomputation, for the shortest step that fits.

    For a pipeline's run it also reports the measured stage times and bubble.

    Example: rankwatch balance rankwatch-runs --stages 4 --micro-batches 16 --memory 80GB -o plan
    """
    from rankwatch_agent.balance import request
    from rankwatch_agent.balance.estimate import estimated_costs
    from rankwatch_agent.balance.measured import measured_pipeline, profiled_costs
    from rankwatch_agent.balance.output import print_measured, print_outcome, to_json, write_settings
    from rankwatch_agent.balance.planner import find_plan
    from rankwatch_agent.balance.timeline import LayerNames
    from rankwatch_agent.store.run_folder import open_run

    if not 0 < time_limit < math.inf:
        raise CommandError("--time-limit: expected a number of seconds above 0")
    limit_mb = math.inf if memory is None else request.megabytes(memory)
    costs = measured = None
    if source and (body or not source.is_dir()):
        costs = _file_costs(source, LayerNames(head or [], body or [], tail or []), micro_batches, as_json)
    elif source:
        run = open_run(source)
        costs, measured = profiled_costs(run), measured_pipeline(run)
    if training_config:
        estimate = estimated_costs(training_config)
        costs = request.with_estimates(costs, estimate) if costs else estimate
    if measured and not as_json:
        print_measured(console(), measured)
    if costs is None:
        if not measured or stages or micro_batches or memory or output:
            raise CommandError(
                f"{source} {_NO_PROFILE}" if source else "give a RUN, a FILE or --training-config"
            )
        print_json({"measured": asdict(measured)}) if as_json else print(f"No plan: the run {_NO_PROFILE}.")
        return
    costs = request.with_layer_count(costs, layers) if layers else costs
    outcome = find_plan(request.make_problem(costs, stages, micro_batches, interleave, limit_mb), time_limit)
    written = write_settings(output, outcome) if output else []
    if as_json:
        print_json(to_json(outcome, measured))
        return
    print_outcome(console(), outcome)
    if written:
        print(f"Wrote {', '.join(written)} to {output}")


def _file_costs(path: Path, names: "LayerNames", micro_batches: int | None, as_json: bool) -> "Costs":
    from rankwatch_agent.balance.dry_run import MoreRunsNeeded
    from rankwatch_agent.balance.request import file_costs

    try:
        return file_costs(path, names, micro_batches)
    except MoreRunsNeeded as needed:
        if as_json:
            print_json({"error": str(needed), "proposed_dry_runs": needed.runs})
            raise
        for number, settings in enumerate(needed.runs, 1):
            print(
                f"Proposed dry run {number}:",
                *(f"  {name}: {value}" for name, value in settings.items()),
                sep="\n",
            )
        raise
