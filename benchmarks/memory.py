"""Resident memory that watching adds to the training process: over 100,000 steps, and with many tensors."""

from benchmarks._trainer import STEADY, WATCHED, Trainer, warmed_up
from benchmarks.harness import at_most, print_table

JOB = {"tensors": 2, "tokens": 1}
MARKS = [1000, 10_000, 25_000, 50_000, 75_000, 100_000]
# By then the bounded buffers have filled.
SETTLED = 25_000
MANY = 20_000
MEGABYTE = 1 << 20


def with_many_tensors() -> None:
    """With glibc's own thresholds: fixed ones never give memory back."""
    job, usual = {"tensors": MANY, "tokens": 1}, dict.fromkeys(name for name in STEADY if "MALLOC" in name)
    with warmed_up({"off": Trainer(job, usual), "on": Trainer(job, WATCHED | usual)}, steps=12) as trainers:
        sizes = {name: each.process.memory_info().rss / MEGABYTE for name, each in trainers.items()}
        trainers["on"].finish()
    added = sizes["on"] - sizes["off"]
    print(f"With {MANY:,} parameters, after 12 steps: {added:.0f} MB, {at_most(added, 60)}")


def main() -> None:
    with warmed_up({"off": Trainer(JOB), "on": Trainer(JOB, WATCHED)}, steps=MARKS[0]) as trainers:
        watched, agent = trainers["on"], trainers["on"].agent()
        unwatched_bytes = trainers["off"].process.memory_info().rss
        added, agents = {}, {}
        for mark in MARKS:
            watched.train(mark - watched.steps)
            added[mark] = (watched.process.memory_info().rss - unwatched_bytes) / MEGABYTE
            agents[mark] = agent.memory_info().rss / MEGABYTE
        watched.finish()
    print_table(
        "Resident memory in MB",
        ["After step", *(f"{mark:,}" for mark in MARKS)],
        [
            ["Added to the training process", *(f"{size:.1f}" for size in added.values())],
            ["The agent", *(f"{size:.0f}" for size in agents.values())],
        ],
    )
    growth = added[MARKS[-1]] - added[SETTLED]
    print(f"Largest: {max(added.values()):.1f} MB, {at_most(max(added.values()), 50)}")
    print(f"Growth after step {SETTLED:,}: {growth:.1f} MB, {at_most(growth, 2)}")
    with_many_tensors()


if __name__ == "__main__":
    main()
