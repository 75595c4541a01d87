// One step, with a row of phases for each rank.

const WAITING = "waiting for peers";
const PHASE_TONES = { unattributed: "line", data: "warning", forward: "accent", backward: "second", optimizer: "clean" };

function drawTimeline(element) {
  const { ranks, note } = data.timelines[offer(byId("step"), data.timelines.map((timeline, index) => [index, timeline.label]))];
  byId("timeline-note").textContent = note;
  const bars = ranks.flatMap(({ bars }, row) => bars.map(([phase, start, length]) => ({ row, phase, start, length })));
  const phases = [...new Set(bars.map((bar) => bar.phase))].sort((a, b) => (a === WAITING) - (b === WAITING));
  const toneOf = (phase) => colour(Object.hasOwn(PHASE_TONES, phase) ? PHASE_TONES[phase] : "quiet");
  const hatched = { color: colour("card"), pattern: { shape: "/", size: 6, fgcolor: colour("quiet"), bgcolor: colour("card"), solidity: 0.25 } };
  const names = ranks.map(({ rank }) => `rank ${rankName(rank)}`);
  const said = (row) => {
    const [[rest, , whole], ...own] = ranks[row].bars;
    const totals = new Map();
    for (const [phase, , length] of own) totals.set(phase, (totals.get(phase) ?? 0) + length);
    totals.set(rest, ranks[row].restMs);
    return `${names[row]}, ${whole.toFixed(1)} ms: ${[...totals].map(([phase, ms]) => `${phase} ${ms.toFixed(1)}`).join(", ")}`;
  };
  const traces = phases.map((phase, at) => {
    const own = bars.filter((bar) => bar.phase === phase);
    return {
      type: "bar",
      orientation: "h",
      name: at ? asText(phase) : "whole step",
      y: own.map((bar) => bar.row),
      width: 0.7,
      base: own.map((bar) => bar.start),
      x: own.map((bar) => bar.length),
      customdata: own.map((bar) => bar.length),
      hovertemplate: "%{fullData.name}: %{customdata} ms<extra></extra>",
      marker: phase === WAITING ? hatched : { color: toneOf(phase) },
    };
  });
  showLegend(element, phases.map((phase) => [phase, toneOf(phase), phase === WAITING ? "hatched" : "box"]));
  const range = [0, Math.max(...bars.map((bar) => bar.start + bar.length)) || 1];
  const xs = indices(9).map((at) => (range[1] * at) / 8);
  element.grid = { xs, rows: ranks.length, range, marks: [], read: (_, row) => said(row), shape: (_, row) => cell(...range, row) };
  return plot(element, traces, {
    height: 50 + 24 * Math.max(ranks.length, 2),
    margin: { l: 12 + CHAR_WIDTH * Math.max(...names.map((name) => name.length)), r: 12, t: 4, b: 40 },
    barmode: "overlay",
    xaxis: axis("ms, by each host's own clock", { range: [...range], nticks: Math.floor(widthOf(element) / 80) }),
    yaxis: axis("", { range: [ranks.length - 0.5, -0.5], tickvals: indices(ranks.length), ticktext: names, showgrid: false }),
  });
}

