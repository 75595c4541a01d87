// Tensors by stored steps. Columns are of equal width, however far apart their steps are.

const SCOPE_NAMES = { weight_before: "weights", gradient: "gradients, after clipping", state_before: "optimizer state" };
const STATISTICS = ["norm", "max", "min", "mean", "nans", "infs", "zeros"];
const COUNTS = ["nans", "infs", "zeros"];
const NEAR_COLUMNS = 10;

function chosenMap() {
  const parts = [...new Set(data.heatMaps.map((map) => map.part))];
  const part = Number(offer(byId("part"), parts.map((index) => [index, data.parts[index].label])));
  const maps = data.heatMaps.filter((map) => map.part === part);
  const rank = offer(byId("rank"), maps.map((map) => [rankName(map.rank), rankName(map.rank)]));
  const { scopes } = maps.find((map) => rankName(map.rank) === rank);
  const scope = offer(byId("scope"), Object.keys(scopes).map((name) => [name, SCOPE_NAMES[name] ?? name.replaceAll("_", " ")]));
  const marks = data.marks.filter((mark) => mark.part === part);
  const near = offer(byId("near"), [["", marks.length ? "all" : ""], ...marks.map((mark) => [mark.step, `near ${mark.step}: ${mark.kind}`])]);
  return { grid: scopes[scope], part: data.parts[part], marks, near, statistic: offer(byId("statistic"), STATISTICS.map((name) => [name, name])) };
}

// A count that is zero wherever a tensor was read is not in the page.
function plane(grid, statistic) {
  if (!grid.values[statistic]) return plane(grid, "zeros").map((row) => row.map((count) => count * 0));
  const values = new Float32Array(Uint8Array.from(atob(grid.values[statistic]), (char) => char.charCodeAt(0)).buffer);
  const columns = grid.firstSteps.length;
  return grid.rows.map((_, index) => Array.from(values.subarray(index * columns, (index + 1) * columns)));
}

// The shade of each cell, and the scale that goes with it. Only a cell that was not read stays blank.
function shading(rows, isCount, isRelative) {
  const shades = (shade) => rows.map((row, y) => row.map((value) => (Number.isNaN(value) ? null : shade(Math.abs(value), y))));
  const sizes = rows.map((row) => row.map(Math.abs).filter((size) => size > 0 && size < Infinity).sort((a, b) => a - b));
  const highest = Math.max(...sizes.map((row) => row.at(-1) ?? 0)) || 1;
  if (isCount) {
    const colorscale = [[0, colour("line")], [1e-9, colour("warning")], [1, colour("critical")]];
    return { z: shades((count) => count), colorscale, zmin: 0, zmax: highest };
  }
  if (!isRelative) {
    const lowest = Math.min(highest / 10, ...sizes.map((row) => row[0] ?? Infinity));
    return { z: shades((size) => Math.log10(clamp(size, lowest, highest))), colorscale: "Viridis", ticks: { tickprefix: "1e", dtick: Math.ceil(Math.log10(highest / lowest) / 6) } };
  }
  const z = shades((size, y) => (sizes[y].length ? clamp(Math.log2(size / sizes[y][sizes[y].length >> 1]), -3, 3) : 0));
  const colorscale = [[0, colour("accent")], [0.5, colour("line")], [1, colour("critical")]];
  return { z, colorscale, zmin: -3, zmax: 3, ticks: { tickvals: [-3, -1, 0, 1, 3], ticktext: ["÷8", "÷2", "1", "×2", "×8"] } };
}

function drawHeatMap(element) {
  const { grid, part, marks, near, statistic } = chosenMap();
  const isCount = COUNTS.includes(statistic);
  byId("colouring").disabled = isCount;
  const [rows, nans, infs] = [statistic, "nans", "infs"].map((name) => plane(grid, name));
  const { ticks, ...shades } = shading(rows, isCount, byId("colouring").value === "change");
  const columns = grid.firstSteps.length;
  const stepsOf = (x) => (grid.firstSteps[x] === grid.lastSteps[x] ? `step ${grid.firstSteps[x]}` : `steps ${grid.firstSteps[x]} to ${grid.lastSteps[x]}`);
  const said = (x, y) => {
    const counts = [[nans, "NaN"], [infs, "infinite"]].flatMap(([each, word]) => (each[y][x] > 0 && !isCount ? [`${each[y][x]} ${word}`] : []));
    if (Number.isNaN(rows[y][x])) return `${stepsOf(x)}: ${counts.length ? `no finite value, ${counts.join(", ")}` : "not read"}`;
    return `${stepsOf(x)}: ${[figure(rows[y][x]), ...counts].join(", ")}`;
  };
  // A step whose figures were not stored lies between two columns.
  const placeOf = (step) => {
    const column = grid.lastSteps.findIndex((last) => last >= step);
    return column < 0 ? columns - 0.5 : grid.firstSteps[column] <= step ? column : column - 0.5;
  };
  const whole = [-0.5, columns - 0.5];
  const range = near === "" ? whole : [-1, 1].map((side) => clamp(Math.floor(placeOf(Number(near))) + side * (NEAR_COLUMNS + 0.5), ...whole));

  const most = Math.min(48, Math.floor((widthOf(element) * 0.4) / 6.2));
  const names = grid.rows.map((name) => (name.length > most ? `…${name.slice(1 - most)}` : name));
  const margin = { l: 14 + 6.2 * Math.max(...names.map((name) => name.length)), r: 52, t: 22, b: 40, autoexpand: false };
  const width = widthOf(element) - margin.l - margin.r;
  const every = (count, room) => Math.ceil(count / Math.max(Math.floor(room), 1));
  const stride = every(range[1] - range[0], width / (CHAR_WIDTH * String(grid.lastSteps.at(-1)).length + 24));
  const stepTicks = indices(columns).filter((at) => at % stride === 0);
  const rowTicks = indices(names.length).filter((at) => at % every(names.length, 54) === 0);
  const colorbar = { thickness: 10, outlinewidth: 0, lenmode: "pixels", len: 150, y: 1, yanchor: "top", x: 1, xpad: 6, ...ticks };
  const text = rows.map((row, y) => row.map((_, x) => `${asText(grid.rows[y])}<br>${said(x, y)}`));
  const traces = [{ type: "heatmap", ...shades, text, hoverinfo: "text", colorbar }];
  const hasBad = !isCount && (grid.values.nans || grid.values.infs);
  if (hasBad) {
    const z = nans.map((row, y) => row.map((count, x) => (count + infs[y][x] > 0 ? 1 : null)));
    const colorscale = [[0, colour("not-finite")], [1, colour("not-finite")]];
    traces.push({ type: "heatmap", z, zmin: 0, zmax: 1, colorscale, showscale: false, hoverinfo: "skip" });
  }
  showLegend(element, hasBad ? [["holds NaN or infinity", colour("not-finite"), "box"]] : []);
  const steps = part.steps[1] - part.steps[0] + 1;
  const joined = columns < grid.storedSteps ? `, here in ${columns} columns` : ", one to a column";
  byId("stored").textContent = `These figures are stored for ${grid.storedSteps.toLocaleString("en")} of ${steps.toLocaleString("en")} steps${joined}.`;

  const placed = marks.map((mark) => ({ ...mark, x: placeOf(mark.step), text: `${mark.kind} at ${mark.step}` }));
  // A frame, since a line would hide the column that it points to.
  const frame = (mark) => ({ ...upright(mark.x, mark.severity, "solid"), type: "rect", x0: mark.x - 0.5, x1: mark.x + 0.5 });
  const read = (x, y) => `${grid.rows[y]}, ${statistic} at ${said(x, y)}`;
  element.grid = { xs: indices(columns), rows: names.length, range: whole, marks: placed.map((mark) => mark.x), read, shape: (x, y) => cell(x - 0.5, x + 0.5, y) };
  return plot(element, traces, {
    height: Math.max(240, 62 + 15 * rowTicks.length),
    margin,
    xaxis: axis("step", { showgrid: false, range: [...range], tickvals: stepTicks, ticktext: stepTicks.map((at) => `${grid.firstSteps[at]}`) }),
    yaxis: axis("", { showgrid: false, range: [names.length - 0.5, -0.5], tickfont: { size: 11 }, tickvals: rowTicks, ticktext: rowTicks.map((at) => asText(names[at])) }),
    shapes: placed.map((mark) => (Number.isInteger(mark.x) ? frame(mark) : upright(mark.x, mark.severity))),
    annotations: markLabels(placed, range, width),
  });
}

