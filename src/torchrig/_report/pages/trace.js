const COLUMNS = 700, MOST_PHASES = 90, OUTSIDE = "(outside any module)", OTHERS = "all others";
const KINDS = ["parameter", "gradient", "optimizer", "activation", "input", "other"];
const PHASES = { forward: PALETTE[0], backward: PALETTE[1], optimizer: PALETTE[2] };
const timeline = byId("timeline"), depth = byId("depth"), device = byId("device"), stacking = byId("stacking");
let pool, view = null;

const owners = () => pool.labels.map(([module, kind, line]) => ({
  module: module ? module.split(".").slice(0, Math.max(1, depth.value)).join(".") : OUTSIDE, kind, line: line ?? "(no line)",
}));

function showTotals() {
  const held = owners().map(owner => ({ ...owner, bytes: 0 }));
  for (let step = 0; step <= pool.peak.step; step++) held[pool.owners[step]].bytes += pool.changes[step];
  const alive = held.filter(each => each.bytes), sum = some => some.reduce((total, each) => total + each.bytes, 0), whole = sum(alive);
  const kinds = KINDS.filter(kind => alive.some(each => each.kind === kind));
  for (const [titles, parts] of [[["module"], kinds], [["kind"], []], [["line"], []]]) {
    const rows = [...groupBy(alive, each => JSON.stringify(titles.map(title => each[title]))).values()].map(group => {
      const names = titles.map(title => group[0][title]), bytes = sum(group);
      const sizes = parts.map(kind => sum(group.filter(each => each.kind === kind)));
      return {
        bytes, keys: [...names.map(() => null), bytes, bytes, ...sizes],
        cells: [...names, sizeOf(bytes), `${Math.round(100 * bytes / whole)}%`, ...sizes.map(size => size ? sizeOf(size) : "")],
      };
    }).sort((a, b) => b.bytes - a.bytes);
    const figures = ["bytes", "share", ...parts];
    showTable(byId(`by-${titles[0]}`), { columns: [...titles, ...figures], figures, rows }, { rowsInPage: 10 });
  }
}

// Give a band to each of those that ever hold the most, and one more to all the others.
function bands() {
  const names = owners().map(owner => owner[stacking.value]);
  const level = new Map(), most = new Map();
  pool.changes.forEach((change, step) => {
    const name = names[pool.owners[step]], now = (level.get(name) ?? 0) + change;
    level.set(name, now);
    most.set(name, Math.max(most.get(name) ?? 0, now));
  });
  const largest = new Set([...most.keys()].sort((a, b) => most.get(b) - most.get(a)).slice(0, PALETTE.length));
  const labels = [...most.keys()].filter(name => largest.has(name));
  const bandOf = names.map(name => largest.has(name) ? labels.indexOf(name) : labels.length);
  return { bandOf, labels: most.size > largest.size ? [...labels, OTHERS] : labels };
}

// Keep each column's highest moment and its last, so that no spike is lost however far out the view.
function sample({ bandOf, labels }, from, to) {
  const levels = labels.map(() => 0), points = [], width = (to - from) / COLUMNS || 1;
  let total = 0, column = null, highest = null, step = 0;
  const apply = () => { levels[bandOf[pool.owners[step]]] += pool.changes[step]; total += pool.changes[step]; };
  const now = time => ({ time, total, levels: [...levels] });
  const flush = () => highest && points.push(highest, now(pool.times[step - 1]));
  for (; pool.times[step] < from; step++) apply();
  points.push(now(from));
  for (; pool.times[step] <= to; step++) {
    const here = Math.floor((pool.times[step] - from) / width);
    if (here !== column) { flush(); column = here; highest = null; }
    apply();
    if (highest === null || total > highest.total) highest = now(pool.times[step]);
  }
  flush();
  return [...points, now(to)];
}

// Imports and loading can take far longer than the steps, so begin just before the first phase.
function opening() {
  const end = Math.max(pool.times.at(-1), pool.phases.at(-1)?.[1] ?? 0);
  const first = Math.min(pool.phases[0]?.[0] ?? 0, pool.times[pool.peak.step]), margin = (end - first) / 50;
  return [Math.max(0, first - margin), end + margin || 1];
}

const KEYS = { "+": [0.25, -0.25], "=": [0.25, -0.25], "-": [-0.5, 0.5], ArrowLeft: [-0.2, -0.2], ArrowRight: [0.2, 0.2] };
timeline.onkeydown = event => {
  if (event.ctrlKey || event.metaKey || !(event.key in KEYS || event.key === "Home")) return;
  event.preventDefault();
  const [from, to] = view ?? opening(), shifts = KEYS[event.key];
  view = shifts ? [Math.max(0, from + shifts[0] * (to - from)), to + shifts[1] * (to - from)] : null;
  draw();
};

// One trace for each kind of phase draws any number of them quickly.
function phaseStrips(phases) {
  return [...groupBy(phases, phase => phase.name)].map(([name, group]) => ({
    name, yaxis: "y2", mode: "lines", showlegend: false, hoverinfo: "skip", opacity: 0.35, line: { color: PHASES[name], width: 14, simplify: false },
    x: group.flatMap(({ x0, x1 }) => [x0, x1, null]), y: group.flatMap(() => [0.98, 0.98, null]),
  }));
}

function draw() {
  const range = view ?? opening(), stack = bands(), points = sample(stack, ...range);
  const traces = stack.labels.map((label, band) => {
    const color = PALETTE[stacking.value === "kind" ? KINDS.indexOf(label) : band] ?? "#b6bcc6";
    return {
      name: plain(label), stackgroup: "all", mode: "lines", line: { shape: "hv", width: 1, color }, fillcolor: color,
      hoverinfo: "text", hovertext: points.map(point => `${wrapped(label)}: ${sizeOf(point.levels[band])}`),
      // Stacking needs times that differ.
      x: points.map((point, number) => point.time + number * 1e-9), y: points.map(point => point.levels[band]),
    };
  });
  const at = pool.times[pool.peak.step], isInView = range[0] <= at && at <= range[1];
  const phases = pool.phases.filter(([start, end]) => end >= range[0] && start <= range[1])
    .map(([start, end, name]) => ({ x0: Math.max(start, range[0]), x1: Math.min(end, range[1]), name }));
  const areFew = phases.length <= MOST_PHASES;
  const strips = (areFew ? phases : []).map(({ x0, x1, name }) => ({
    type: "rect", x0, x1, yref: "paper", y0: 1, y1: 1.05, line: { width: 0 }, fillcolor: PHASES[name], opacity: 0.35,
    label: { text: (x1 - x0) / (range[1] - range[0]) * timeline.clientWidth > 80 ? name : "", font: { size: 11 } },
  }));
  const peak = { type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1.05, line: { width: 1.5, dash: "dot", color: INK } };
  return chart(timeline, areFew ? traces : [...traces, ...phaseStrips(phases)], {
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    height: 440, showlegend: true, margin: { t: 56, r: 16, b: 40, l: 56 }, hovermode: "x unified",
    xaxis: { range: [...range], ticksuffix: " ms", hoverformat: ".3f" },
    yaxis: { ticksuffix: "B", exponentformat: "SI", minexponent: 0, fixedrange: true, rangemode: "tozero" },
    shapes: isInView ? [...strips, peak] : strips,
    annotations: isInView ? [{ x: at, yref: "paper", y: 1.05, yanchor: "bottom", xanchor: at > (range[0] + range[1]) / 2 ? "right" : "left", showarrow: false, text: `peak: ${pool.peak.size}` }] : [],
  });
}

function choose() {
  pool = data.pools[device.selectedIndex];
  view = null;
  byId("headline").textContent = pool.headline;
  depth.value = pool.depth;
  showTotals();
  showTable(byId("alive"), pool.alive, { rowsInPage: 15 });
  showTable(byId("kept"), pool.kept, { rowsInPage: 15 });
  return draw();
}

byId("memory").hidden = !data.pools.length;
device.hidden = data.pools.length < 2;
for (const { name } of data.pools) device.add(new Option(name));
device.onchange = choose;
depth.oninput = () => { showTotals(); draw(); };
stacking.onchange = draw;
if (data.pools.length) choose().then(() => {
  const show = range => { view = range; draw(); };
  timeline.on("plotly_doubleclick", () => show(null));
  timeline.on("plotly_relayout", change => {
    if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) show([...timeline.layout.xaxis.range]);
    else if ("xaxis.autorange" in change || "xaxis.range" in change) show(null);
  });
});
byId("modules-section").hidden = !data.modules.rows.length;
showTable(byId("modules"), data.modules, { rowsInPage: 15 });
showTable(byId("operators"), data.operators, { rowsInPage: 15 });
