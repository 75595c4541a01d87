"""The report says what happened, stays small, and keeps users' text as text."""

import base64
import json
import re

import numpy as np
import pytest
from benchmarks._made_up_runs import SPIKE, made_up_run
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.schema.environment import Environment
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Coverage, RankInfo, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import GRADIENT, STATS, TensorInfo, TensorNames, TensorTable
from rankwatch_agent.analysis.report.curves import thinned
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
        StepRecord(0, 0, 10**6, [(MARKUP, 0, 10**5)], loss=float("nan"), gradient_norm=float("inf")),
        Coverage(skipped={MARKUP: MARKUP}),
    ]
    evidence = {MARKUP: [MARKUP, float("nan")]}
    finding = Finding("non_finite", "critical", f"{MARKUP}. {MARKUP}", 0, [0], MARKUP, evidence)
    folder = tmp_path_factory.mktemp("markup") / "<i>run"
    return report(write_run(folder, [(source, record) for record in records], [finding]))


def test_a_real_run_gives_verdict_finding_way_back_and_its_own_figures(faulty):
    job, page_file = faulty
    text = " ".join(
        re.sub(r"<[^>]*>", " ", page_file.read_text().split("<main>")[1].split("</main>")[0]).split()
    )

    assert (
        text.index("1 critical finding.") < text.index("Last good checkpoint") < text.index("bit 3 changed")
    )
    assert f"Last good checkpoint: {job.folder}/step-4.pt (step 4)" in text
    assert "Next: Test that device's memory" in text.replace("&#39;", "'")
    assert "do not resume" in text.split("step-10.pt")[1]
    assert all(
        words in text for words in ("data parallel 2", "productive steps", "weights 12 times", "torch")
    )

    charts = charts_of(page_file)
    losses = np.mean([[step.loss for step in job.records(StepRecord, rank)] for rank in range(2)], axis=0)
    assert charts["curves"][0]["loss"] == [list(range(12)), pytest.approx(losses, rel=1e-5)]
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
    steps, losses = charts["curves"][0]["loss" if shape["ranks"] == 1 else "highestLoss"]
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

        def show(page_file):
            page.goto(page_file.as_uri())
            for chart in ("curves", "heat-map", "phases"):
                page.locator(f"#{chart}").scroll_into_view_if_needed()
                page.locator(f"#{chart}[data-drawn]").wait_for()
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
        ("scope", "gradients"),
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
    assert '["backward",["rank 0","rank 1"]' in first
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
def test_users_text_is_shown_as_text(show, with_markup):
    page = show(with_markup)

    assert page.title().startswith("<i>run")
    assert page.locator("img, a[href^=http], svg a").count() == 0
    assert MARKUP in page.locator(".finding").inner_text()
    assert page.locator("#heat-map g.ytick").text_content() == "<b>w</b>"
    assert MARKUP in page.locator("#phases .legendtext").all_text_contents()


@pytest.mark.servers
def test_a_thousand_ranks_draw(show, tmp_path):
    page = show(
        report(made_up_run(tmp_path / "run", ranks=1024, steps=4, tensors=200, interval=4, spike_step=0))
    )

    assert page.locator(".seat").count() == 1024
    assert page.locator(".seat.warning").all_inner_texts() == ["1023"]
    assert "32 of 1024 ranks" in page.inner_text("#timeline-note")
