"""At the default settings, bugs in a loop that trains on a GPU get the rules that they get on the CPU."""

from gpu.jobs import NEEDS_GPU, run_on_gpu

pytestmark = NEEDS_GPU

# Bug -> its rule. Each is a training of its own, in this order.
BUGS = {
    "none": None,
    "kept": "gradients_not_cleared",
    "cleared": "gradients_discarded",
    "twice": "stepped_twice",
    "clipped late": "clipping_misplaced",
    "eval": "left_in_eval",
    "first batch": "first_batch_only",
    "no loss": "zero_loss",
    "no rate": "zero_rate",
}
LOOPS = """
    import gc, sys

    def train(bug):
        model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 1)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), 0.0 if bug == "no rate" else 1e-3, fused=True)
        loader = torch.utils.data.DataLoader(torch.randn(60 * 16, 9), 16)
        torch.cuda.set_sync_debug_mode("error")
        for step, rows in enumerate([None] * 60 if bug == "first batch" else loader):
            rows = (next(iter(loader)) if rows is None else rows).pin_memory().cuda(non_blocking=True)
            model.train(bug != "eval" or step < 20)
            if bug != "kept":
                optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(rows[:, :8]), rows[:, 8:])
            (loss * (bug != "no loss")).backward()
            if bug == "cleared":
                optimizer.zero_grad()
            for _ in range(1 + (bug == "twice")):
                optimizer.step()
            if bug == "clipped late":
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.cuda.set_sync_debug_mode("default")

    torch.manual_seed(0)
    for bug in sys.argv[1:]:
        train(bug)
        gc.collect()
    torch.cuda.synchronize()
"""


def test_each_bug_gets_its_rule_and_nothing_waits_for_the_device(tmp_path):
    job = run_on_gpu(tmp_path, LOOPS, *BUGS)

    found = [(one.training, one.evidence["rule"]) for one in job.alarms() if one.kind != "slowdown"]
    assert sorted(found) == [(training, rule) for training, rule in enumerate(BUGS.values()) if rule]


def test_a_resume_that_loses_adams_state_and_repeats_its_data_is_named(tmp_path):
    script = """
        import sys
        from rankwatch import startup

        def train(resumes):
            model, _, optimizer = set_up(fused=True)
            scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
            if resumes:
                saved = torch.load("state.pt")
                model.load_state_dict(saved["model"])
                scheduler.load_state_dict(saved["scheduler"])
            for step in range(20):
                train_step(model, optimizer, *batch(step))
                scheduler.step()
                if step == 0 and not resumes:
                    # The save comes before the export thread has fetched the batches' fingerprints.
                    (export := startup.session().exporter._encoding).acquire()
            if not resumes:
                parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
                torch.save({name: part.state_dict() for name, part in parts.items()}, "state.pt")
                export.release()

        train(sys.argv[1] == "again")
        torch.cuda.synchronize()
    """
    assert run_on_gpu(tmp_path, script, "first").alarms() == []

    (finding,) = run_on_gpu(tmp_path, script, "again").alarms()

    assert finding.kind == "resume"
    assert "state is new" in finding.message
    assert "repeat the batches" in finding.message
