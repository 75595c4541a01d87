"""The size of the report of a very long and of a very wide run, and how soon it shows its first chart."""

import functools
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from benchmarks._made_up_runs import made_up_run, made_up_week
from benchmarks.harness import Spread, at_most, print_table
from rankwatch_agent.analysis.report.contents import gather
from rankwatch_agent.analysis.report.page import render
from rankwatch_agent.store.run_folder import open_run

RUNS = {
    "100,000 steps, 2 ranks": functools.partial(
        made_up_run, ranks=2, steps=100_000, tensors=300, interval=128, spike_step=0
    ),
    "1,024 ranks, 100 steps": functools.partial(
        made_up_run, ranks=1024, steps=100, tensors=300, interval=64, spike_step=0
    ),
    "604,800 packed steps, 8 ranks": functools.partial(made_up_week, ranks=8, steps=604_800),
}


def seconds_to_open(browser: Browser, page_file: Path) -> float:
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        start = time.perf_counter()
        page.goto(page_file.as_uri())
        page.locator("#curves[data-drawn]").wait_for()
        return time.perf_counter() - start


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for index, (name, make) in enumerate(RUNS.items()):
            run = make(Path(scratch, f"run-{index}"))
            start = time.perf_counter()
            page_file = run / "report.html"
            page_file.write_text(render(gather(open_run(run))), "utf-8")
            writing_s, megabytes = time.perf_counter() - start, page_file.stat().st_size / 1e6
            opening = Spread.of(seconds_to_open(browser, page_file) for _ in range(5))
            targets = f"{at_most(megabytes, 10)}; {at_most(opening.median, 2)}"
            rows.append((name, f"{writing_s:.1f}", f"{megabytes:.1f}", opening, targets))
        browser.close()
    print_table("The report", ("Run", "Written in, s", "MB", "First chart after, s", "Targets"), rows)


if __name__ == "__main__":
    main()
