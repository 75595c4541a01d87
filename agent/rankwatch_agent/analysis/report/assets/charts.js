"use strict";
// What all charts share. These scripts are joined into one, in the order that page.py gives.

const root = document.documentElement;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("charts").textContent);
const colour = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();
// Plotly reads tags and entities in labels, and users' names must stay text.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const rankName = (rank) => (rank === null ? "unknown" : String(rank));
const figure = (value) => String(Number(value.toPrecision(6)));
const clamp = (value, lowest, highest) => Math.min(Math.max(value, lowest), highest);
const indices = (count) => [...Array(count).keys()];
const PRINT_WIDTH = 680;
const CHAR_WIDTH = 7;
const widthOf = (element) => ("printing" in root.dataset ? PRINT_WIDTH : element.clientWidth);

function plot(element, traces, layout) {
  const shared = {
    width: widthOf(element),
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { family: "system-ui, sans-serif", size: 12, color: colour("quiet") },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    showlegend: false,
    // On a touch screen a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  element.style.height = `${layout.height}px`;
  element.fixedShapes = [...(layout.shapes ?? [])];
  return Plotly.react(element, traces, { ...shared, ...layout }, { displayModeBar: false });
}

function axis(title, more = {}) {
  const line = colour("line");
  return { title: { text: title }, gridcolor: line, linecolor: line, zeroline: false, tickangle: 0, ...more };
}

// Keeps the choice where the new options still have it. A choice of one is not shown.
function offer(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  if (options.some(([value]) => String(value) === chosen)) select.value = chosen;
  select.closest("label").hidden = !options.length || (options.length === 1 && !options[0][1]);
  return select.value;
}

// Of [label, colour, shape]. In HTML, since that wraps on a narrow screen.
function showLegend(element, entries) {
  const items = entries.map(([label, tone, shape = "line"]) => {
    const item = Object.assign(document.createElement("span"), { className: `key ${shape}`, textContent: label });
    item.style.setProperty("--tone", tone);
    return item;
  });
  element.closest("section").querySelector(".legend").replaceChildren(...items);
}

// Labels above a plot, of which `range` takes `width` pixels. One that would cover a graver one is left out.
function markLabels(marks, [from, to], width) {
  const taken = [];
  return marks.flatMap(({ x, text, severity }) => {
    const [at, size] = [((x - from) / (to - from || 1)) * width, CHAR_WIDTH * text.length + 10];
    const left = Math.min(Math.max(at - size / 2, 0), width - size);
    if (x < from || x > to || taken.some(([start, end]) => left < end && left + size > start)) return [];
    taken.push([left, left + size]);
    const place = { x, xshift: left + size / 2 - at, y: 1, yref: "paper", yanchor: "bottom" };
    return [{ ...place, text: asText(text), showarrow: false, font: { color: colour(severity) } }];
  });
}

function upright(x, tone, dash = "dot") {
  return { type: "line", xref: "x", yref: "paper", x0: x, x1: x, y0: 0, y1: 1, line: { color: colour(tone), width: 1.5, dash } };
}

// A chart's `grid` has `xs`, the places that the cursor can take; `rows`, their number; `marks`, the places of
// findings; `read(column, row)`, the text; and `shape(column, row)`, the cursor as drawn.
function onKey(element, event) {
  const { grid } = element;
  if (!grid?.xs.length || event.ctrlKey || event.metaKey || event.altKey) return;
  const last = grid.xs.length - 1;
  const nearest = (x) => grid.xs.reduce((best, each, at) => (Math.abs(each - x) < Math.abs(grid.xs[best] - x) ? at : best), 0);
  const marks = grid.marks.map(nearest).sort((a, b) => a - b);
  const isNew = !grid.cursor;
  let [column, row] = grid.cursor ?? [0, 0];
  const [stride, page] = [isNew ? 0 : 1, Math.ceil(grid.xs.length / 10)];
  let [from, to] = element.layout.xaxis.range;
  const zoom = (factor) => ([from, to] = [from, to].map((end) => grid.xs[column] + (end - grid.xs[column]) * factor));
  const actions = {
    ArrowLeft: () => (column -= stride),
    ArrowRight: () => (column += stride),
    ArrowUp: () => (row -= stride),
    ArrowDown: () => (row += stride),
    PageUp: () => (column -= page),
    PageDown: () => (column += page),
    Home: () => (column = 0),
    End: () => (column = last),
    f: () => (column = marks.find((at) => isNew || at > column) ?? marks[0] ?? column),
    "+": () => zoom(0.5),
    "=": () => zoom(0.5),
    "-": () => zoom(2),
    0: () => ([from, to] = grid.range),
  };
  const action = actions[event.key] ?? actions[event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  action();
  grid.cursor = [column, row] = [clamp(column, 0, last), clamp(row, 0, grid.rows - 1)];
  const shift = grid.xs[column] < from || grid.xs[column] > to ? grid.xs[column] - (from + to) / 2 : 0;
  const range = [Math.max(from + shift, grid.range[0]), Math.min(to + shift, grid.range[1])];
  element.closest("section").querySelector("output").textContent = grid.read(column, row);
  Plotly.relayout(element, { "xaxis.range": range, shapes: [...element.fixedShapes, grid.shape(column, row)] });
}

function cell(x0, x1, row) {
  return { type: "rect", x0, x1, y0: row - 0.5, y1: row + 0.5, line: { color: colour("text"), width: 2 } };
}

