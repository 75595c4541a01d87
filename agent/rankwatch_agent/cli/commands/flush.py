"""`rankwatch flush`: forwards what a run's agents have not delivered."""

import sys
from typing import Annotated

import typer

from rankwatch_agent.cli.common import JsonOption, RunArgument, checked_settings, print_json
from rankwatch_agent.errors import CommandError

_ITEMS = {"traces": "spans", "metrics": "data points", "logs": "log records"}


def command(
    run: RunArgument,
    to: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="An OTLP backend, in place of RANKWATCH_DESTINATIONS. Repeatable."),
    ] = None,
    resend: Annotated[
        bool, typer.Option("--resend", help="Send everything again, also what was delivered or rejected.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Forward what a run has not delivered yet, to OTEL_EXPORTER_OTLP_ENDPOINT and the other destinations.

    It is safe to repeat: each destination gets only what it has not had. Exits 1 if a backend rejected
    anything, now or earlier, and 2 if something could not be delivered.

    Example: rankwatch flush rankwatch-runs --to http://collector:4318
    """
    from rankwatch_agent.forward.destinations import checked_destinations
    from rankwatch_agent.forward.flush import flush
    from rankwatch_agent.store.run_folder import open_run

    destinations = checked_destinations(checked_settings(destinations=to or None))
    opened = open_run(run)
    if not destinations:
        raise CommandError("no destination: give --to URL, or set OTEL_EXPORTER_OTLP_ENDPOINT")
    results = flush(opened, destinations, resend)
    if as_json:
        print_json([result._asdict() for result in results])
    else:
        for result in results:
            counts = [f"{result.sent:,} {_ITEMS[result.signal]} sent"]
            counts += [
                f"{count:,} {what}" for what in ("rejected", "left") if (count := getattr(result, what))
            ]
            if result.rejected_earlier:
                counts.append(f"{result.rejected_earlier:,} rejected earlier ({result.earlier_answer})")
            print(f"{result.destination}: {', '.join(counts)}")
    if stopped := next((result for result in results if result.problem), None):
        raise CommandError(
            f"{stopped.destination} is not taking telemetry ({stopped.problem}); the rest is kept"
        )
    if any(result.rejected or result.rejected_earlier for result in results):
        print("rankwatch: once the backend is put right, --resend sends the whole run again", file=sys.stderr)
        raise typer.Exit(1)
