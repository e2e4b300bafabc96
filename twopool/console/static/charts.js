// Draws each [data-chart] from the columns in [data-history].

const HEIGHT = 190;

const whole = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const brief = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 2 });
const perSecond = (value) => `${whole(value)}/s`;
const wait = (seconds) => (seconds < 1 ? `${whole(seconds * 1000)}ms` : `${whole(seconds)}s`);
const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");

// `least` keeps an axis from blowing noise up into mountains.
const RATE = { label: brief, value: perSecond, least: 1 };
const CHARTS = {
  wait: {
    scales: { y: { label: wait, value: wait, least: 0.1 }, depth: { label: brief, value: whole, least: 100 } },
    series: [
      { column: "backlog", label: "Backlog (right)", color: "secondary", scale: "depth", area: true },
      { column: "p99_wait", label: "Fresh wait, p99", color: "primary", dash: [3, 4], width: 1.25 },
      { column: "median_wait", label: "median", color: "primary", width: 2 },
    ],
  },
  outcomes: {
    scales: { y: RATE },
    series: [
      { column: "succeeded", label: "Succeeded", color: "primary", area: true },
      { column: "retried", label: "Retried", color: "waiting" },
      { column: "parks", label: "Parked", color: "parked" },
    ],
  },
  folding: {
    scales: { y: RATE },
    series: [
      { column: "folded", label: "Saved", color: "primary", area: true },
      { column: "runs", label: "Run", color: "muted" },
    ],
  },
};

const plots = new WeakMap();
let shown;

// A canvas cannot read the style sheet, so an element is asked for the theme's colour.
function color(name, opacity = 1) {
  const probe = document.getElementById("probe");
  probe.style.color = `var(--${name})`;
  return getComputedStyle(probe).color.replace("rgb(", "rgba(").replace(")", `, ${opacity})`);
}

function create(element, { scales, series }, data) {
  const axis = {
    stroke: () => color("muted"),
    font: `11px ${getComputedStyle(element).fontFamily}`,
    ticks: { show: false },
    grid: { show: false },
  };
  const options = {
    width: element.clientWidth,
    height: HEIGHT,
    padding: [10, scales.depth ? 0 : 12, 0, 0],
    cursor: { y: false, drag: { x: false }, sync: { key: "history" } },
    legend: { markers: { width: 0, fill: (_, at) => `var(--${series[at - 1].color})` } },
    scales: {
      x: { range: () => shown.span },
      ...Object.fromEntries(
        Object.entries(scales).map(([key, { least }]) => [
          key,
          { range: (_, low, high) => [0, Math.max(high * 1.1, least)] },
        ]),
      ),
    },
    axes: [
      { ...axis, size: 26, space: 90, values: (_, ticks) => ticks.map(clock) },
      ...Object.entries(scales).map(([scale, { label }], at) => ({
        ...axis,
        scale,
        side: at ? 1 : 3,
        size: 48,
        space: 36,
        grid: { show: !at, width: 1, stroke: () => color("line") },
        values: (_, ticks) => ticks.map(label),
      })),
    ],
    series: [
      { label: "At", value: (_, time) => (time == null ? "" : clock(time)) },
      ...series.map(({ label, scale = "y", width = 1.5, dash, area, color: name }) => ({
        label,
        scale,
        width,
        dash,
        points: { show: false },
        stroke: () => color(name),
        fill: area ? () => color(name, 0.14) : undefined,
        value: (plot, value, at, pointer) => {
          const figure = pointer == null ? plot.data[at].at(-1) : value;
          return figure == null ? "–" : scales[scale].value(figure);
        },
      })),
    ],
  };
  const plot = new uPlot(options, data, element);
  new ResizeObserver(() => plot.setSize({ width: element.clientWidth, height: HEIGHT })).observe(element);
  return plot;
}

export function drawCharts() {
  const source = document.querySelector("[data-history]");
  if (!source) return;
  shown = JSON.parse(source.dataset.history);
  for (const element of document.querySelectorAll("[data-chart]")) {
    const chart = CHARTS[element.dataset.chart];
    const data = [shown.time, ...chart.series.map(({ column }) => shown[column])];
    if (!plots.has(element)) plots.set(element, create(element, chart, data));
    plots.get(element).setData(data);
    plots.get(element).setLegend({ idx: plots.get(element).cursor.idx });
  }
}
