"""The cost of a check, from 100 to 10,000 tensors."""

from benchmarks._trainer import WATCHED, Trainer, take_turns, warmed_up
from benchmarks.harness import Spread, at_most, print_table

# Tensors, and rounds.
CASES = [(100, 150), (1000, 40), (10_000, 9)]
# Linear, with room for tables that outgrow the caches.
MAX_GROWTH = 1.5
MAX_MICROSECONDS = 15


def microseconds_per_tensor(tensors: int, rounds: int) -> Spread:
    job = {"tensors": tensors, "tokens": 1}
    trainers = {"off": Trainer(job), "on": Trainer(job, {**WATCHED, "RANKWATCH_INTERVAL": "1"})}
    with warmed_up(trainers, steps=4):
        watched = trainers["on"]
        background_before_s = watched.background_s
        seconds = take_turns(trainers, rounds)
        background_s = (watched.background_s - background_before_s) / (rounds + 1)
        watched.finish()
    return Spread.of((seconds["on"] - seconds["off"] + background_s) / tensors * 1e6)


def main() -> None:
    costs = {tensors: microseconds_per_tensor(tensors, rounds) for tensors, rounds in CASES}
    growth = {tensors: cost.median / costs[CASES[0][0]].median for tensors, cost in costs.items()}
    print_table(
        "Added CPU time with every step checked, export included",
        ["Parameters", "ms a step", "µs a parameter", "Target", "Times the first row", "Target"],
        [
            [
                f"{tensors:,}",
                f"{cost.median * tensors / 1000:.1f}",
                f"{cost:.1f}",
                at_most(cost.median, MAX_MICROSECONDS),
                f"{growth[tensors]:.2f}",
                at_most(growth[tensors], MAX_GROWTH),
            ]
            for tensors, cost in costs.items()
        ],
    )


if __name__ == "__main__":
    main()
