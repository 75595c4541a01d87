// Panels of curves over one axis of steps, with a colour for each training of each attempt.

const TONES = 8;
const LOGGED = "logged:";
// A panel is its title and its series. A series is its key, its name, and how it differs from a plain line.
const TRAINING_PANELS = [
  ["Loss", [["highestLoss", "highest loss of a rank", { width: 0.7, opacity: 0.45 }], ["loss", "loss"]]],
  ["Gradient norm, before clipping", [["gradientNorm", "gradient norm before clipping"], ["appliedNorm", "gradient norm after clipping", { asDots: true }]]],
  ["Step time in seconds, on the slowest rank", [["seconds", "step time (s)"]]],
];
const VITAL_PANELS = [
  ["learningRate", "Learning rate"],
  ["samples", "Samples a second"],
  ["tokens", "Tokens a second"],
  ["flops", "FLOP/s of all ranks"],
  ["utilisation", "Utilisation in percent"],
  ["deviceBytes", "Device memory in bytes, on the fullest rank"],
  ["hostBytes", "Host memory in bytes, on the fullest rank"],
];

function shownParts() {
  const lines = [...new Set(data.parts.map((part) => part.line))];
  const each = lines.map((line) => [line, lines.length > 1 ? `training ${line}` : ""]);
  const isFirst = !byId("line").value;
  offer(byId("line"), lines.length > 1 && data.parts.length <= TONES ? [["all", "all"], ...each] : each);
  if (isFirst && data.parts.length > TONES) byId("line").value = data.parts[data.marks[0]?.part ?? data.parts.length - 1].line;
  const chosen = byId("line").value;
  return data.parts
    .map((part, index) => ({ ...part, index, tone: colour(`part-${index % TONES}`) }))
    .filter((part) => chosen === "all" || String(part.line) === chosen);
}

function valueAt([steps, values] = [[], []], step) {
  return values[steps.indexOf(step)];
}

// Where nothing was clipped, the second curve would only repeat the first.
function wasClipped({ series: { appliedNorm = [[], []], gradientNorm } }) {
  return appliedNorm[0].some((step, at) => appliedNorm[1][at] < 0.999 * (valueAt(gradientNorm, step) ?? Infinity));
}

function drawPanels(element, allPanels, heights, type) {
  const parts = shownParts();
  const has = (part, key) => part.series[key]?.[0].length && (key !== "appliedNorm" || wasClipped(part));
  const panels = allPanels.filter(([, series]) => parts.some((part) => series.some(([key]) => has(part, key))));
  const margin = { l: 56, r: 12, t: 22, b: 40 };
  const sizes = panels.map((_, at) => heights[at] ?? heights.at(-1));
  const total = sizes.reduce((sum, size) => sum + size, 0) || 1;
  const layout = { height: total + margin.t + margin.b, margin, hovermode: "x", annotations: [] };
  const traces = [];
  let top = 1;
  panels.forEach(([title, series], at) => {
    const [suffix, bottom] = [at ? at + 1 : "", Math.max(top - sizes[at] / total, 0)];
    const domain = [bottom + 6 / total, top - 26 / total];
    layout[`yaxis${suffix}`] = axis("", { domain, type, nticks: 5, exponentformat: "SI", minexponent: 4 });
    // Plotly would put a constant rate of 0.003 on an axis from -1 to 1.
    const values = parts.flatMap((part) => series.flatMap(([key]) => part.series[key]?.[1] ?? []));
    if (type === "linear" && values[0] && values.every((value) => value === values[0])) layout[`yaxis${suffix}`].range = [0, 2 * values[0]].sort((a, b) => a - b);
    const place = { xref: "paper", yref: "paper", x: 0, y: domain[1], xanchor: "left", yanchor: "bottom" };
    layout.annotations.push({ ...place, text: asText(title), showarrow: false, bgcolor: colour("card"), font: { color: colour("text") } });
    for (const part of parts) {
      for (const [key, name, { width = 1.5, opacity = 1, asDots = false } = {}] of series.filter(([key]) => has(part, key))) {
        const [x, y] = part.series[key];
        const style = { mode: asDots ? "markers" : x.length < 30 ? "lines+markers" : "lines", line: { color: part.tone, width }, marker: { size: 4, color: part.tone }, opacity };
        const hovertemplate = "%{fullData.name}: %{y:.6~g}<extra></extra>";
        traces.push({ x, y, name: asText([name, part.label].filter(Boolean).join(", ")), yaxis: `y${suffix}`, hovertemplate, ...style });
      }
    }
    top = bottom;
  });
  const shows = (key) => panels.some(([, series]) => series.some(([each]) => each === key)) && parts.some((part) => has(part, key));
  const showsNaN = allPanels === TRAINING_PANELS && parts.some((part) => has(part, "notFinite"));
  if (showsNaN) {
    layout.yaxis20 = { overlaying: "y", range: [-1, 0.06], visible: false, fixedrange: true };
    for (const part of parts.filter((part) => has(part, "notFinite"))) {
      const [x, y] = part.series.notFinite;
      const marker = { symbol: "x-thin", size: 7, line: { width: 1.5, color: parts.length > 1 ? part.tone : colour("critical") } };
      traces.push({ x, y, name: "loss not finite", yaxis: "y20", mode: "markers", marker, hoverinfo: "name" });
    }
  }

  const [first, last] = [Math.min(...parts.map((part) => part.steps[0])), Math.max(...parts.map((part) => part.steps[1]))];
  const marks = data.marks.filter((mark) => parts.some((part) => part.index === mark.part));
  const pad = Math.max((last - first) / 100, 0.5);
  const range = [first - pad, Math.max(last, ...marks.map((mark) => mark.step)) + pad];
  const width = widthOf(element) - margin.l - margin.r;
  const wholeSteps = last - first < 10 ? { dtick: Math.ceil((last - first + 1) / 5) } : { nticks: Math.floor(width / 80) + 1 };
  layout.xaxis = axis("step", { anchor: `y${panels.length > 1 ? panels.length : ""}`, range: [...range], exponentformat: "none", ...wholeSteps });
  layout.shapes = marks.map((mark) => upright(mark.step, mark.severity));
  const whose = (mark) => (parts.length > 1 ? ` (${data.parts[mark.part].label})` : "");
  layout.annotations.push(...markLabels(marks.map((mark) => ({ ...mark, x: mark.step, text: mark.kind + whose(mark) })), range, width));

  showLegend(element, [
    ...(parts.length > 1 ? parts.map((part) => [part.label, part.tone]) : []),
    ...(shows("highestLoss") ? [["highest loss of a rank", colour("quiet"), "faint"]] : []),
    ...(shows("appliedNorm") ? [["gradient norm after clipping", colour("quiet"), "dotted"]] : []),
    ...(showsNaN ? [["loss not finite", colour("quiet"), "cross"]] : []),
  ]);
  const xs = [...new Set([...traces.flatMap((trace) => trace.x), ...marks.map((mark) => mark.step)])].sort((a, b) => a - b);
  const said = (part, step) => [
    ...(showsNaN && valueAt(part.series.notFinite, step) === 0 ? ["loss not finite"] : []),
    ...panels.flatMap(([, series]) => series).flatMap(([key, name]) => {
      const value = has(part, key) ? valueAt(part.series[key], step) : undefined;
      return value === undefined ? [] : [`${name} ${figure(value)}`];
    }),
    ...marks.filter((mark) => mark.part === part.index && mark.step === step).map((mark) => `${mark.severity} ${mark.kind}`),
  ].join(", ");
  const read = (column) => parts
    .map((part) => [part, said(part, xs[column])])
    .flatMap(([part, text]) => (text ? [`Step ${xs[column]}${part.label && ` of ${part.label}`}: ${text}.`] : []))
    .join(" ");
  element.grid = { xs, rows: 1, range, marks: marks.map((mark) => mark.step), read, shape: (column) => upright(xs[column], "text", "solid") };
  return plot(element, traces, layout);
}

function drawCurves(element) {
  return drawPanels(element, TRAINING_PANELS, [190, 135], byId("log-scale").checked ? "log" : "linear");
}

function drawVitals(element) {
  const keys = [...new Set(shownParts().flatMap((part) => Object.keys(part.series)))].filter((key) => key.startsWith(LOGGED));
  const key = offer(byId("logged"), keys.map((each) => [each, each.slice(LOGGED.length)]));
  const panels = [...(key ? [[key, `Logged: ${key.slice(LOGGED.length)}`]] : []), ...VITAL_PANELS];
  return drawPanels(element, panels.map(([each, title]) => [title, [[each, title]]]), [105], "linear");
}

