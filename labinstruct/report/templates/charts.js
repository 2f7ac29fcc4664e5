// Draws each Chart of charts.py with uPlot. The legend shows the values under the pointer.
const COLOURS = 6;
const HEIGHT = 220;
const MAX_DOTS = 20;
const DASHES = [[8, 5], [2, 4], [10, 4, 2, 4]];
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const isTiny = (value) => value && Math.abs(value) < 1e-4;
const rounded = (value, digits) => Number(value.toPrecision(digits));
const tickText = (tick) =>
  Math.abs(tick) >= 1e4 ? COMPACT.format(tick) : isTiny(tick) ? rounded(tick, 4).toExponential() : `${rounded(tick, 4)}`;
const valueText = (value) =>
  Math.abs(value) >= 10 ? value.toFixed(1) : isTiny(value) ? value.toExponential(2) : `${rounded(value, 3)}`;

function drawMarks(plot, marks) {
  const { ctx, bbox } = plot;
  const size = 12 * uPlot.pxRatio;
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = themed("ink");
  ctx.lineWidth = uPlot.pxRatio;
  ctx.setLineDash([size / 6, size / 4]);
  ctx.font = `${size}px system-ui, sans-serif`;
  ctx.textBaseline = "bottom";
  Object.entries(marks).forEach(([name, value], index) => {
    const x = plot.valToPos(value, "x", true);
    const side = x > bbox.left + bbox.width / 2 ? -1 : 1;
    ctx.textAlign = side < 0 ? "right" : "left";
    ctx.stroke(new Path2D(`M${x} ${bbox.top} v${bbox.height}`));
    ctx.fillText(name, x + (side * size) / 3, bbox.top + bbox.height - size * (0.2 + 1.2 * index));
  });
  ctx.restore();
}

function drawChart(element, chart, labels) {
  const xs = [...new Set(Object.values(chart.lines).flat().map(([x]) => x))].sort((a, b) => a - b);
  const column = (points, at) => {
    const byX = new Map(points.map((point) => [point[0], point[at]]));
    return xs.map((x) => (Number.isFinite(byX.get(x)) ? byX.get(x) : null));
  };
  const data = [xs];
  const series = [{ label: chart.x_label, value: (_, x) => (x === null ? "" : x.toLocaleString("en")) }];
  const bands = [];
  const add = (values, options) => {
    data.push(values);
    return series.push({ spanGaps: true, width: 2, ...options }) - 1;
  };

  labels.forEach((label, index) => {
    const points = chart.lines[label];
    const isLevel = Object.hasOwn(chart.levels, label);
    if (!points.length && !isLevel) return;
    const colour = () => themed(`series-${index % COLOURS}`);
    const band = Object.hasOwn(chart.bands, label) ? chart.bands[label] : [];
    const [low, high] = [1, 2].map((at) => column(band, at));
    add(isLevel ? xs.map(() => chart.levels[label]) : column(points, 1), {
      label: label === chart.title ? "value" : label,
      stroke: colour,
      swatch: `var(--series-${index % COLOURS})`,
      dash: isLevel ? DASHES[index % DASHES.length].map((length) => length * uPlot.pxRatio) : [],
      points: { show: !isLevel && points.length <= MAX_DOTS, size: 6, fill: colour },
      class: isLevel ? "level" : "line",
      value: (_, y, __, at) => {
        if (y === null) return "";
        return valueText(y) + (low[at] === null ? "" : ` [${valueText(low[at])}, ${valueText(high[at])}]`);
      },
    });
    if (!band.length) return;
    const edge = { class: "edge", width: 0, points: { show: false } };
    bands.push({ series: [add(high, edge), add(low, edge)], fill: () => `${colour()}24` });
  });

  const axis = { stroke: () => themed("soft"), ticks: { show: false }, font: "12px system-ui, sans-serif" };
  const wholeSteps = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));
  const values = (_, ticks) => ticks.map(tickText);
  const plot = new uPlot(
    {
      width: element.clientWidth,
      height: HEIGHT,
      series,
      bands,
      scales: {
        x: { time: false, range: (_, low, high) => (low === high ? [low - 1, high + 1] : [low, high]) },
        y: chart.y_range ? { range: chart.y_range } : {},
      },
      axes: [
        {
          ...axis,
          values,
          size: 22,
          label: chart.x_label,
          labelFont: axis.font,
          labelSize: 18,
          grid: { show: false },
          ...(xs.every(Number.isInteger) && { incrs: wholeSteps }),
        },
        { ...axis, values, size: 56, grid: { stroke: () => themed("line"), width: 1 } },
      ],
      cursor: { y: false, drag: { x: false } },
      legend: {
        markers: {
          stroke: (_, at) => series[at].swatch,
          dash: (_, at) => (series[at].class === "level" ? "dashed" : "solid"),
        },
      },
      hooks: {
        draw: [(drawn) => drawMarks(drawn, chart.marks)],
        setLegend: [({ root, legend }) => root.querySelector("tr").classList.toggle("pointed", legend.idx != null)],
      },
    },
    data,
    element,
  );
  new ResizeObserver(() => plot.setSize({ width: element.clientWidth, height: HEIGHT })).observe(element);
  const redraw = () => plot.batch(() => plot.redraw(false));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  addEventListener("beforeprint", redraw);
  addEventListener("afterprint", redraw);
}
