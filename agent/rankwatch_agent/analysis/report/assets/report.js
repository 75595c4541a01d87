// When each chart is drawn: as it comes near the screen, so that a long run's page opens at once, and again
// when a control, the width or the theme changes.

const charts = Object.entries({ curves: drawCurves, "vital-signs": drawVitals, "heat-map": drawHeatMap, phases: drawTimeline })
  .filter(([id]) => byId(id))
  .map(([id, draw]) => ({ element: byId(id), draw, isWanted: false, drawings: 0 }));

async function redraw(chart) {
  const number = ++chart.drawings;
  chart.isWanted = true;
  chart.width = chart.element.clientWidth;
  delete chart.element.dataset.drawn;
  chart.element.closest("section").querySelector("output").textContent = "";
  await chart.draw(chart.element);
  if (number === chart.drawings) chart.element.dataset.drawn = "";
}

const redrawAll = () => charts.filter((chart) => chart.isWanted).forEach(redraw);

for (const chart of charts) {
  const section = chart.element.closest("section");
  const whenFirstSeen = () => chart.isWanted || redraw(chart);
  new IntersectionObserver((entries) => entries.some((entry) => entry.isIntersecting) && whenFirstSeen(), { rootMargin: "200px" }).observe(section);
  section.addEventListener("focusin", whenFirstSeen);
  section.addEventListener("change", (event) => (event.target.id === "line" ? redrawAll() : redraw(chart)));
  chart.element.addEventListener("keydown", (event) => onKey(chart.element, event));
}
// A screenshot of the whole page leaves a chart no width for a moment, and Plotly would then lose its scale.
const hasNewWidth = (chart) => chart.isWanted && ![0, chart.width].includes(chart.element.clientWidth);
addEventListener("resize", () => charts.filter(hasNewWidth).forEach(redraw));

function setTheme(isDark) {
  root.dataset.theme = isDark ? "dark" : "light";
  redrawAll();
}
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let isDark = prefersDark.matches;
setTheme(isDark);
prefersDark.addEventListener("change", () => "printing" in root.dataset || setTheme((isDark = prefersDark.matches)));
byId("theme").addEventListener("click", () => setTheme((isDark = !isDark)));

// Paper is light and narrow, and gets every chart, also those that nobody has scrolled to.
addEventListener("beforeprint", () => {
  root.dataset.printing = "";
  charts.forEach((chart) => (chart.isWanted = true));
  document.querySelectorAll(".finding:not(.info) details").forEach((evidence) => (evidence.open = true));
  setTheme(false);
});
addEventListener("afterprint", () => {
  delete root.dataset.printing;
  setTheme(isDark);
});
