"""Detection rate: single bits flipped in real training on three ranks, by site, misses included."""

import argparse
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

from benchmarks.detection.campaign import BITS, SITES, Result, default_interval, run_campaign
from benchmarks.harness import at_least, at_most, print_table

# The mantissa from its lowest bit, then the exponent, then the sign.
BIT_RANGES = {
    "float32": [(0, 7), (8, 15), (16, 22), (23, 26), (27, 29), (30, 30), (31, 31)],
    "bfloat16": [(0, 3), (4, 6), (7, 10), (11, 13), (14, 14), (15, 15)],
}
ALWAYS_CAUGHT = ("weight", "optimizer state", "recomputed activation")
CONCURRENT_JOBS = 4


def campaign(
    pool: Executor, sites: Sequence[str], bits: dict[str, list[int]], interval: int, **env: object
) -> list["Future[list[Result]]"]:
    """A job for each dtype. `bits` may name a bit several times."""

    def run(dtype: str) -> list[Result]:
        strikes = [(site, bit) for site in sites for bit in bits[dtype]]
        with tempfile.TemporaryDirectory() as folder:
            return run_campaign(Path(folder), dtype, [*strikes, (None, 0)], interval, **env)

    return [pool.submit(run, dtype) for dtype in bits]


def print_results(title: str, results: list[Result]) -> None:
    by_site = {site: own for site in SITES if (own := [one for one in results if one.fault.site == site])}
    rows = []
    for site, own in by_site.items():
        caught = [result for result in own if result.alarm]
        delays = [result.delay for result in caught]
        kinds = Counter(result.alarm.kind for result in caught)
        rows.append(
            [
                site,
                len(own),
                len(own) - len(caught),
                f"{len(caught) / len(own):.0%}",
                f"{sum(result.names_the_rank for result in caught) / len(caught):.0%}" if caught else "",
                f"{statistics.median_low(delays)}, {max(delays)}" if caught else "",
                ", ".join(f"{kind} {count}" for kind, count in kinds.most_common()),
            ]
        )
    header = ["Site", "Faults", "Missed", "Recall", "Right rank", "Delay: median, most", "Reported as"]
    print_table(title, header, rows)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--full", action="store_true", help="every bit, and over 1,000 faults")
    parser.add_argument(
        "--default-interval", type=int, metavar="N", help="instead of measuring what auto picks"
    )
    arguments = parser.parse_args()
    full = arguments.full
    with tempfile.TemporaryDirectory() as folder:
        interval = arguments.default_interval or default_interval(Path(folder), steps=1100)

    every_bit = {dtype: list(range(width)) for dtype, width in BITS.items()}
    range_ends = {
        dtype: sorted({bit for ends in ranges for bit in ends}) for dtype, ranges in BIT_RANGES.items()
    }
    repeated = {dtype: bits * 4 for dtype, bits in every_bit.items()}
    # A fault at the default interval takes hundreds of steps to play out.
    few = range_ends if full else {"float32": [16, 30]}
    with ThreadPoolExecutor(CONCURRENT_JOBS) as pool:
        groups = [[site] for site in SITES] if full else [SITES]
        jobs = {
            "RANKWATCH_INTERVAL=1": campaign(pool, SITES, repeated if full else range_ends, 1),
            f"The default interval, which is {interval} for this model": [
                job for sites in groups for job in campaign(pool, sites, few, interval)
            ],
        }
        tables = []
        for title, futures in jobs.items():
            tables.append([result for future in futures for result in future.result()])
            print_results(title, tables[-1])

    every_step, everything = tables[0], [result for table in tables for result in table]
    faults = sum(result.fault.site is not None for result in everything)
    false_alarms = sum(bool(result.alarm) for result in everything if result.fault.site is None)
    missed = sum(not result.names_the_rank for result in every_step if result.fault.site in ALWAYS_CAUGHT)
    print(f"{faults:,} faults" + (f", {at_least(faults, 1000)}" if full else ""))
    print(f"{missed} missed at interval 1 in {', '.join(ALWAYS_CAUGHT)}, {at_most(missed, 0)}")
    print(f"{false_alarms} alarms in {len(everything) - faults} controls, {at_most(false_alarms, 0)}")
    return int(bool(missed or false_alarms))


if __name__ == "__main__":
    sys.exit(main())
