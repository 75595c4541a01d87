"""Made-up ranks that report to the real engine, on a clock that the test moves."""

from rankwatch.schema.records import RankInfo, Source
from rankwatch.settings.load import load_settings
from rankwatch_agent.detect.engine import Engine


class SimulatedJob:
    def __init__(self, ranks=3, watched=None, mesh=lambda rank: {}):
        self.engine = Engine(load_settings({"RANKWATCH_STRICT": "1"}))
        self.now_s = 1000.0
        for rank in range(ranks) if watched is None else watched:
            info = RankInfo(
                instance_id=str(rank),
                host=f"n{rank}",
                pid=1,
                process_start_ns=0,
                world_size=ranks,
                mesh=mesh(rank),
            )
            self.tell({rank: info})
        self.wait(1)

    def tell(self, records):
        """`records` is keyed by rank."""
        for rank, record in records.items():
            self.engine.observe(Source("run", 0, rank, f"n{rank}"), record, self.now_s)

    def wait(self, seconds):
        """Returns all findings so far."""
        self.now_s += seconds
        self.engine.tick(self.now_s)
        return self.engine.findings

    def finish(self):
        self.engine.finish(self.now_s)
        return self.engine.findings
