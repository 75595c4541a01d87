"""The report says what happened, stays small, and keeps users' text as text."""

import base64
import html
import json
import re

import numpy as np
import pytest
from benchmarks._made_up_runs import SPIKE, made_up_run
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.schema.environment import Environment
from rankwatch.schema.findings import Finding
from rankwatch.schema.integrity import StepFlops
from rankwatch.schema.records import STEPS_SEEN, Axis, Coverage, RankInfo, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import GRADIENT, STATS, TensorInfo, TensorNames, TensorTable
from rankwatch.schema.vitals import Capacity
from rankwatch_agent.analysis.report import reading
from rankwatch_agent.analysis.report.contents import gather
from rankwatch_agent.analysis.report.curves import thinned
from rankwatch_agent.analysis.report.page import render
from rankwatch_agent.store.packed_steps import pack_steps
from rankwatch_agent.store.run_folder import open_run
from rankwatch_agent.store.synthetic import write_run
from rig import cli, run_job
from rig.browser import chromium

MARKUP = (
    """</script><img src=x onerror="document.title='broken'"><a href="http://127.0.0.1:9/">&amp;{{7*7}}</a>"""
)


def report(run, *options):
    done = cli("report", run, "-o", run / "page.html", *options)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, str(run / "page.html"), "")
    return run / "page.html"


def charts_of(page_file):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page_file.read_text())[1])


def text_of(page_file):
    main = page_file.read_text().split("<main>")[1].split("</main>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", main)).split())


def values_of(grid, statistic):
    return np.frombuffer(base64.b64decode(grid["values"][statistic]), "<f4").reshape(len(grid["rows"]), -1)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    script = """
        from rig.training import *

        model, called, optimizer = set_up()
        for step in range(12):
            if step in (4, 10) and RANK == 0:
                torch.save(model.state_dict(), f"step-{step}.pt")
            if (step, RANK) == (7, 1):
                flip_bit(model.blocks[1].fc.weight, 1234, 3)
            train_step(called, optimizer, *batch(step))
        finish(norm=model.head.weight.grad.norm().item())
    """
    job = run_job(tmp_path_factory.mktemp("faulty"), script, ranks=2, env={"RANKWATCH_INTERVAL": 1})
    return job, report(job.run.path)


@pytest.fixture(scope="module")
def with_markup(tmp_path_factory):
    """Markup in every place that a user names, and figures that JSON cannot hold."""
    source = Source("run", 0, 0, "node")
    stats = np.zeros(1, STATS)
    stats["norm"], stats["mean"] = 1e300, np.nan
    records = [
        RankInfo("id", MARKUP, 1, 0, device=MARKUP),
        Environment(sections={MARKUP: {MARKUP: MARKUP}}),
        TensorNames(first=0, tensors=[TensorInfo("<b>w</b>", "float64", (1,))]),
        TensorTable(0, GRADIENT, 0, bytes(4), stats.tobytes()),
        StepRecord(
            0,
            0,
            10**6,
            [(MARKUP, 0, 10**5)],
            loss=float("nan"),
            gradient_norm=float("inf"),
            logged={MARKUP: 1.0},
        ),
        Coverage(skipped={MARKUP: MARKUP}),
    ]
    evidence = {MARKUP: [MARKUP, float("nan")], "rule": MARKUP, "samples": [{"indices": [MARKUP]}]}
    finding = Finding(
        "non_finite", "critical", f"{MARKUP}. `{MARKUP}`", 0, [0], MARKUP, evidence, hosts=[MARKUP]
    )
    folder = tmp_path_factory.mktemp("markup") / "<i>run"
    return report(write_run(folder, [(source, record) for record in records], [finding]))


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    """At the defaults. The first attempt turns NaN at step 6, and the second writes over its last save."""
    script = """
        import time
        from pathlib import Path
        from rig.training import *

        model, called, optimizer = set_up()
        first, last = Path("a-long-name-" * 12), Path("last.pt")
        start = 4 * first.exists()
        if start:
            saved = torch.load(first)
            model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
        if RANK == 1:
            model.blocks[1].register_full_backward_hook(lambda *_: time.sleep(0.1))
        for step in range(start, 10):
            inputs, targets = batch(step)
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(called(inputs), targets)
            (loss * (float("nan") if (start, step) == (0, 6) else 1)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            if RANK == 0 and step in (3, 9):
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state, first if step == 3 else last)
        finish()
    """
    folder = tmp_path_factory.mktemp("restarted")
    for _ in range(2):
        job = run_job(folder, script, ranks=2, env={"RANKWATCH_RUN_ID": "again"})
    return job, report(job.run.path)


@pytest.fixture(scope="module")
def long_with_nans(tmp_path_factory):
    """Two trainings of 300 steps. In the second, `b` is all NaN at step 217 and `c` is always zero."""
    ids, records = np.arange(3, dtype="<u4").tobytes(), []
    names = TensorNames(first=0, tensors=[TensorInfo(name, "float32", (8,)) for name in "abc"])
    for training, step in np.ndindex(2, 300):
        stats = np.zeros(3, STATS)
        stats["count"], stats["norm"] = 8, (1000 * training + step + 1, 1, 0)
        if (training, step) == (1, 217):
            stats[1] = (8, np.nan, np.nan, np.nan, 0, 8, 0, 0, 0)
        start_ns = (300 * training + step) * 10**9
        own = [RankInfo("id", "host", 1, 0), names] * (not records)
        own += [TensorTable(step, GRADIENT, start_ns, ids, stats.tobytes())] * (step != 100)
        own += [StepRecord(step, start_ns, start_ns + 10**9, loss=training + step / 1000)]
        records += [(Source("run", 0, 0, "node", training), record) for record in own]
    findings = [
        Finding("non_finite", "critical", "b is NaN.", 217, [0], "b", training=1),
        *(Finding("spike", "warning", "A spike.", step, [0], training=1) for step in (100, 215, 216)),
    ]
    return report(write_run(tmp_path_factory.mktemp("nans") / "run", records, findings))


def test_attempts_are_told_apart_and_a_path_has_one_verdict(restarted):
    job, page_file = restarted
    text, charts = text_of(page_file), charts_of(page_file)

    assert f"Resume from {job.folder}/last.pt (step 10 of attempt 1) Its files were verified" in text
    assert "good to step 6, spoilt from 7" in text
    assert "a-long-name- (step 4 of attempt 0)" in text
    states = re.findall(
        r"attempt (\d) 10 \S+/last.pt [^a-z]*(?:kB)? \S+ m?s (written over|good: resume)", text
    )
    assert states == [("0", "written over"), ("1", "good: resume")]
    assert [(part["label"], part["steps"]) for part in charts["parts"]] == [
        ("attempt 0", [0, 9]),
        ("attempt 1", [4, 9]),
    ]
    has_nans = {each["part"]: "nans" in each["scopes"][GRADIENT]["values"] for each in charts["heatMaps"]}
    assert not has_nans[1]


@pytest.mark.alone
def test_a_rank_that_is_slow_in_backward_is_told_from_the_one_that_waits(restarted):
    typical = next(each for each in charts_of(restarted[1])["timelines"] if "typical" in each["label"])
    waits, slow = ({name: ms for name, _, ms in rank["bars"]} for rank in typical["ranks"])

    assert slow["backward"] >= 100
    assert waits["waiting for peers"] > waits["backward"]
    assert typical["note"].startswith("Rank 1 worked longest")


def test_the_gradient_norm_is_given_before_and_after_clipping(restarted):
    series = charts_of(restarted[1])["parts"][1]["series"]

    assert min(series["gradientNorm"][1]) > 0.1
    assert series["appliedNorm"][1][:2] == pytest.approx([0.01, 0.01], rel=1e-3)


def test_each_training_has_its_own_curves_and_each_stored_step_its_column(long_with_nans):
    charts = charts_of(long_with_nans)

    assert [part["series"]["loss"][1][0] for part in charts["parts"]] == [0, 1]
    assert {mark["part"] for mark in charts["marks"]} == {1}
    for each in charts["heatMaps"]:
        grid = each["scopes"][GRADIENT]
        assert grid["firstSteps"] == grid["lastSteps"] == [step for step in range(300) if step != 100]
        assert values_of(grid, "norm")[0].tolist() == [
            1000 * each["part"] + step + 1 for step in grid["firstSteps"]
        ]
    assert "Training 1. No save was seen" in text_of(long_with_nans)


def test_vital_signs_coverage_and_evidence_of_packed_steps_are_in_plain_units(tmp_path):
    """Two replicas, each split over two ranks, which share their batch."""
    records = []
    for rank in range(4):
        mesh = {"data": Axis(rank // 2, 2), "tensor": Axis(rank % 2, 2)}
        figures = {"samples": 8, "tokens": 80, "host_bytes": 100 + rank, "logged": {"reward": float(rank)}}
        seconds = {"forward": 0.5, "backward": 1.0}
        steps = [
            StepRecord(n, n * 2 * 10**9, (n + 1) * 2 * 10**9, seconds=seconds, **figures) for n in range(16)
        ]
        own = [RankInfo("id", "host", 1, 0, 4, mesh=mesh), Capacity(peak_flops=1000.0), StepFlops(0, 500.0)]
        own += [pack_steps(steps, ()), Coverage(checked={STEPS_SEEN: 16, "weights": 1})]
        records += [(Source("run", 0, rank, "node"), record) for record in own]
    samples = [
        {"rank": 1, "micro_batch": 0, "position": 3, "indices": [7, 19]},
        {"rank": 2, "micro_batch": 1, "position": 5},
    ]
    evidence = {
        "rule": "jump",
        "since_ns": 1_700_000_000 * 10**9,
        "ranks": {"0": {"waited_ns": 2_500_000}},
        "samples": samples,
    }
    finding = Finding(
        "spike", "warning", "A spike.", 3, [1], evidence=evidence, hosts=["node-7"], devices=["GPU-1"]
    )
    page_file = report(write_run(tmp_path / "run", records, [finding]))
    text, charts = text_of(page_file), charts_of(page_file)

    expected = {
        "samples": 8,
        "tokens": 80,
        "flops": 1000,
        "utilisation": 25,
        "hostBytes": 103,
        "logged:reward": 1.5,
    }
    assert {name: charts["parts"][0]["series"][name][1] for name in expected} == {
        name: [value] * 16 for name, value in expected.items()
    }
    assert charts["timelines"][0]["ranks"][0]["restMs"] == 500
    assert "laid end to end" in charts["timelines"][0]["note"]
    for words in (
        "Checked weights on 6% of steps.",
        "rule jump",
        "since 2023-11-14 22:13:20 UTC",
        '"waited": "2.5 ms"',
        "Hosts: node-7. Devices: GPU-1.",
        "rank 1, micro-batch 0: indices 7, 19; rank 2, micro-batch 1: position 5 in the stream",
    ):
        assert words in text


def test_a_real_run_gives_verdict_finding_way_back_and_its_own_figures(faulty):
    job, page_file = faulty
    text = text_of(page_file)

    assert text.index("1 critical finding.") < text.index("Resume from") < text.index("bit 3 changed")
    assert f"Resume from {job.folder}/step-4.pt (step 4)" in text
    assert "from before weight_corruption at step 7. Passed over: 1 later save (1 spoilt)." in text
    assert "Next: Test that device's memory" in text
    assert "do not resume" in text.split("step-10.pt")[1]
    assert all(
        words in text for words in ("data parallel 2", "productive steps", "weights 12 times", "torch")
    )

    charts = charts_of(page_file)
    losses = np.mean([[step.loss for step in job.records(StepRecord, rank)] for rank in range(2)], axis=0)
    assert charts["parts"][0]["series"]["loss"] == [list(range(12)), pytest.approx(losses, rel=1e-5)]
    assert [each["rank"] for each in charts["heatMaps"]] == [1, 0]
    gradients = charts["heatMaps"][0]["scopes"][GRADIENT]
    norms = values_of(gradients, "norm")[gradients["rows"].index("head.weight")]
    assert (len(norms), norms[-1]) == (12, pytest.approx(job.result(1)["norm"], rel=1e-5))
    assert charts["timelines"][0]["label"] == "Step 7: weight_corruption"


@pytest.mark.parametrize(
    "shape",
    [
        {"ranks": 1, "steps": 100_000, "tensors": 1500, "interval": 384, "spike_step": 384 * 141},
        {"ranks": 1024, "steps": 10, "tensors": 20, "interval": 8, "spike_step": 8},
    ],
    ids=["100,000 steps", "1,024 ranks"],
)
def test_a_huge_run_stays_under_ten_megabytes_with_its_spikes(tmp_path, shape):
    page_file = report(made_up_run(tmp_path / "run", **shape))

    assert page_file.stat().st_size < 10e6
    charts = charts_of(page_file)
    steps, losses = charts["parts"][0]["series"]["loss" if shape["ranks"] == 1 else "highestLoss"]
    assert len(steps) < 3100
    assert losses[steps.index(shape["spike_step"])] == SPIKE

    suspect = charts["heatMaps"][0]
    grid = suspect["scopes"][GRADIENT]
    assert suspect["rank"] == shape["ranks"] - 1
    for statistic, spike in (("norm", SPIKE), ("min", -SPIKE), ("mean", -SPIKE)):
        ((row, column),) = np.argwhere(values_of(grid, statistic) == spike)
        assert row == len(grid["rows"]) - 1
        assert grid["firstSteps"][column] <= shape["spike_step"] <= grid["lastSteps"][column]
    assert (
        sum(1 + int((re.findall(r"and (\d+) more", row) or [0])[0]) for row in grid["rows"])
        == shape["tensors"]
    )
    assert suspect["rank"] in [each["rank"] for each in charts["timelines"][0]["ranks"]]


def test_a_findings_step_and_tensor_keep_their_own_cells_in_a_large_run(tmp_path):
    run = made_up_run(tmp_path / "run", ranks=1, steps=900, tensors=400, interval=1, spike_step=451)
    write_run(run, findings=[Finding("spike", "critical", "A spike.", 451, [0], "layers.399.weight")])
    grid = charts_of(report(run))["heatMaps"][0]["scopes"][GRADIENT]

    ((row, column),) = np.argwhere(values_of(grid, "norm") == SPIKE)
    assert (grid["rows"][row], grid["firstSteps"][column], grid["lastSteps"][column]) == (
        "layers.399.weight",
        451,
        451,
    )
    assert len(grid["firstSteps"]) < grid["storedSteps"] == 900


def test_a_long_runs_curves_are_the_same_from_arrays_as_from_records(tmp_path, monkeypatch):
    records = []
    for rank in range(3):
        steps = [
            StepRecord(
                step,
                step * 10**9,
                (step + 1) * 10**9 + rank,
                loss=None if step == 3 else np.nan if (step, rank) == (5, 2) else step + rank / 4,
                tokens=10 * step + rank,
                input_elements=step + 1,
                logged={"kl": rank / 2} if step % 4 else {},
            )
            for step in range(20)
        ]
        own = [RankInfo("id", "host", 1, 0, 3), StepFlops(0, 7.0), pack_steps(steps[:-1], ()), steps[-1]]
        records += [(Source("run", 0, rank, "node"), record) for record in own]
    run = open_run(write_run(tmp_path / "run", records))
    whole = gather(run)
    monkeypatch.setattr(reading, "_MOST_UNPACKED", 0)
    quick = gather(run)

    assert quick.charts == whole.charts
    assert whole.charts["parts"][0]["series"]["notFinite"][0] == [5]
    assert ["rank 0's times" in render(each) for each in (whole, quick)] == [False, True]
    # Which save is good then depends on what every rank checked.
    write_run(run.path, findings=[Finding("canary", "critical", "A wrong product.", 9, [2])])
    assert not gather(run).goodput_is_of_one_rank


def test_any_rank_can_be_asked_for(tmp_path):
    run = made_up_run(tmp_path / "run", ranks=20, steps=2, tensors=2, interval=1, spike_step=1)

    assert [each["rank"] for each in charts_of(report(run, "--rank", 13))["heatMaps"]][:2] == [13, 19]
    refused = cli("report", run, "--rank", 20)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)


def test_a_run_without_a_step_is_not_called_clean(tmp_path):
    page_file = report(
        write_run(tmp_path / "run", [(Source("run", 0, None, "node"), RankInfo("id", "host", 1, 0))])
    )

    assert "No step was seen" in page_file.read_text()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(-1000, 1000) | st.just(np.nan), min_size=1, max_size=200), st.integers(1, 10))
def test_thinning_keeps_the_extremes_the_ends_and_the_order(values, buckets):
    known = [(step, value) for step, value in enumerate(values) if value == value]
    steps, kept = thinned(np.arange(len(values)), np.array(values, float), buckets, [5])
    points = list(zip(steps, kept, strict=True))

    assert points == [point for point in known if point[0] in steps]
    assert len(points) <= 2 * buckets + 3
    assert (points[:1], points[-1:]) == (known[:1], known[-1:])
    assert (min(kept, default=0), max(kept, default=0)) == tuple(
        end((value for _, value in known), default=0) for end in (min, max)
    )
    assert (5 in steps) == (5 in dict(known))


def test_markup_in_a_run_is_escaped(with_markup):
    ours = with_markup.read_text().split("<script>")[0]

    assert not re.search(r"<img|<b>w|<i>|<a href=\"http", ours)
    assert ours.count("</script>") == 1


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def show(browser):
    """Opens a report and draws all its charts. The test fails on any console message or request."""
    complaints = []
    with browser.new_context(viewport={"width": 1240, "height": 900}, offline=True) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda request: request.is_navigation_request() or complaints.append(request.url))

        def show(page_file, width=1240, scrolls=True):
            page.set_viewport_size({"width": width, "height": 900})
            page.goto(page_file.as_uri())
            for chart in page.locator(".chart").all() if scrolls else ():
                chart.scroll_into_view_if_needed()
                chart.and_(page.locator("[data-drawn]")).wait_for()
            return page

        yield show
    assert complaints == []


def drawn(page, chart, expression):
    return page.locator(f"#{chart}[data-drawn]").evaluate(f"chart => {expression}")


@pytest.mark.servers
def test_the_controls_work(show, faulty):
    job, page_file = faulty
    page = show(page_file)

    assert drawn(page, "curves", "chart.layout.shapes.map(shape => shape.x0)") == [7]
    page.check("#log-scale")
    assert drawn(page, "curves", "chart.layout.yaxis.type") == "log"

    seen = set()
    choices = [
        ("scope", "gradients, after clipping"),
        ("statistic", "max"),
        ("colouring", "by magnitude"),
        ("statistic", "zeros"),
    ]
    for control, label in [("scope", "weights"), *choices]:
        page.select_option(f"#{control}", label=label)
        seen.add(drawn(page, "heat-map", "JSON.stringify(chart.data[0].z)"))
    assert len(seen) == 5
    page.select_option("#statistic", "norm")
    page.select_option("#rank", label="0")
    hover = drawn(page, "heat-map", "chart.data[0].text.at(-2).at(-1)")
    assert hover.startswith("head.weight<br>step 11: ")
    assert float(hover.split()[-1]) == pytest.approx(job.result(0)["norm"], rel=1e-4)

    bars = "JSON.stringify(chart.data.map(trace => [trace.name, trace.y, trace.x]))"
    first = drawn(page, "phases", bars)
    assert '["backward",[0,1]' in first
    page.select_option("#step", index=1)
    assert drawn(page, "phases", bars) != first


@pytest.mark.servers
def test_light_and_dark_follow_the_system_and_the_button(show, faulty):
    page = show(faulty[1])

    def colours(theme):
        page.locator(f"html[data-theme={theme}]").wait_for()
        body = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
        return body, drawn(page, "curves", "chart.layout.paper_bgcolor")

    light = colours("light")
    page.emulate_media(color_scheme="dark")
    assert not set(colours("dark")) & set(light)
    page.click("#theme")
    assert colours("light") == light


@pytest.mark.servers
def test_a_chart_keeps_its_scale_through_a_screenshot_of_the_whole_page(show, faulty):
    """The browser makes the page one pixel wide for a moment."""
    page = show(faulty[1])
    ticks = "[...chart.querySelectorAll('[class^=y][class$=tick] text')].map(each => each.textContent)"
    charts = ("curves", "vital-signs")
    first = [drawn(page, chart, ticks) for chart in charts]

    for width in (1, 1240):
        page.set_viewport_size({"width": width, "height": 900})
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    assert [drawn(page, chart, ticks) for chart in charts] == first
    assert all(len(each) > 4 for each in first)


@pytest.mark.servers
def test_users_text_is_shown_as_text(show, with_markup):
    page = show(with_markup)

    assert page.title().startswith("<i>run")
    assert page.locator("img, a[href^=http], svg a").count() == 0
    assert MARKUP in page.locator(".finding").inner_text()
    assert f"Logged: {MARKUP}" in page.locator("#vital-signs .annotation-text").all_text_contents()
    assert page.locator("#heat-map g.ytick").text_content() == "<b>w</b>"
    assert MARKUP in page.locator("#timeline .key").all_text_contents()


@pytest.mark.servers
def test_a_thousand_ranks_draw(show, tmp_path):
    page = show(
        report(made_up_run(tmp_path / "run", ranks=1024, steps=4, tensors=200, interval=4, spike_step=0))
    )

    assert page.locator(".seat").count() == 1024
    assert page.locator(".seat.warning").all_inner_texts() == ["1023"]
    assert "32 of 1024 ranks" in page.inner_text("#timeline-note")


@pytest.mark.servers
def test_one_step_of_300_is_found_and_read_from_the_keyboard(show, long_with_nans):
    page = show(long_with_nans)

    def after(chart, *keys):
        page.focus(f"#{chart}")
        for key in keys:
            page.keyboard.press(key)
        return page.locator(f"#{chart} ~ output").inner_text()

    shapes = drawn(page, "heat-map", "chart.layout.shapes.map(shape => [shape.x0, shape.x1])")
    # Step 100 has no column, so the later ones are one to the left.
    assert shapes[:2] == [[215.5, 216.5], [99.5, 99.5]]
    assert drawn(page, "heat-map", "chart.data[1].z.map(row => row.indexOf(1))") == [-1, 216, -1]
    assert drawn(page, "heat-map", "chart.data[0].z[2].includes(null)") is False
    assert after("heat-map", *"ffff", "ArrowDown") == "b, norm at step 217: no finite value, 8 NaN"
    assert after("heat-map", "ArrowRight", "ArrowUp") == "a, norm at step 218: 1219"
    page.select_option("#near", "217")
    assert drawn(page, "heat-map", "chart.layout.xaxis.range") == [205.5, 226.5]
    page.select_option("#part", label="training 0")
    assert drawn(page, "heat-map", "[chart.data.length, chart.layout.shapes?.length ?? 0]") == [1, 0]

    page.focus("#log-scale")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "curves"
    assert after("curves", "End", "ArrowLeft").startswith("Step 298 of training 0: loss 0.298")
    after("curves", "+", "+")
    assert 200 < drawn(page, "curves", "chart.layout.xaxis.range[0]") < 298
    assert len(set(drawn(page, "curves", "chart.data.map(trace => trace.line.color)"))) == 2
    page.select_option("#line", label="training 1")
    assert after("curves", "Home").startswith("Step 0 of training 1: loss 1,")
    assert after("phases", "ArrowDown") == "rank 0, 1000.0 ms: unattributed 1000.0"
    assert page.evaluate(COLLIDING_LABELS) == []


STICKING_OUT = """[...document.querySelectorAll("td, p, dd, select, section .main-svg, .annotation-text")]
    .filter(each => each.getBoundingClientRect().right
        > each.closest("section").getBoundingClientRect().right + 1)
    .map(each => each.outerHTML.slice(0, 200))"""
COLLIDING_LABELS = """[...document.querySelectorAll(".chart")].flatMap(chart => {
    const labels = [...chart.querySelectorAll(".annotation-text, .xtick text")];
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    return labels.flatMap((one, at) => labels.slice(0, at)
        .filter(other => meet(one.getBoundingClientRect(), other.getBoundingClientRect()))
        .map(other => [one.textContent, other.textContent]));
})"""


@pytest.mark.servers
def test_all_fits_a_narrow_screen(show, restarted):
    page = show(restarted[1], width=420)

    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    assert page.evaluate(STICKING_OUT) == page.evaluate(COLLIDING_LABELS) == []
    assert page.locator("#checkpoints td:has(code)").first.bounding_box()["width"] > 300


@pytest.mark.servers
def test_paper_gets_every_chart_in_light_colours_at_its_width(show, restarted):
    page = show(restarted[1], width=1600, scrolls=False)
    page.click("#theme")
    charts = """[...document.querySelectorAll('.chart')]
        .map(each => [each.layout?.width, each.layout?.paper_bgcolor])"""
    assert page.evaluate(charts)[-1] == [None, None]
    page.evaluate(f"addEventListener('beforeprint', () => {{ window.printed = {charts} }})")

    assert page.pdf().startswith(b"%PDF")
    assert page.evaluate("window.printed") == [[680, "#ffffff"]] * 4
    page.locator("html[data-theme=dark]").wait_for()
    assert drawn(page, "curves", "chart.layout.width") > 1000
