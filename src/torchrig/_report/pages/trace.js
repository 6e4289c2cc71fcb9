const COLUMNS = 700, OUTSIDE = "outside any module", OTHERS = "other modules";
const timeline = byId("timeline"), depth = byId("depth"), device = byId("device");
let pool, view = null;

const cutTo = (name, parts) => name === null ? OUTSIDE : name.split(".").slice(0, parts).join(".");

// Give a band to each of the modules that ever hold the most, and one more to all the others.
function bands() {
  const names = pool.modules.map(name => cutTo(name, Math.max(1, depth.value)));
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

function draw() {
  const range = view ?? [0, pool.times.at(-1) * 1.02 || 1], stack = bands(), points = sample(stack, ...range);
  const traces = stack.labels.map((label, band) => {
    const color = PALETTE[band] ?? "#b6bcc6";
    return {
      name: plain(label), stackgroup: "all", mode: "lines", line: { shape: "hv", width: 0, color }, fillcolor: color,
      hoveron: "points+fills", hoverinfo: "name+y",
      // Stacking needs times that differ.
      x: points.map((point, number) => point.time + number * 1e-9), y: points.map(point => point.levels[band]),
    };
  });
  const at = pool.times[pool.peak.step], isInView = range[0] <= at && at <= range[1];
  return chart(timeline, traces, {
    height: 420, showlegend: true, margin: { t: 36, r: 16, b: 40, l: 56 },
    xaxis: { range: [...range], ticksuffix: " ms" },
    yaxis: { ticksuffix: "B", exponentformat: "SI", minexponent: 0, fixedrange: true, rangemode: "tozero" },
    shapes: isInView ? [{ type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line: { width: 1.5, dash: "dot" } }] : [],
    annotations: isInView ? [{ x: at, yref: "paper", y: 1, yanchor: "bottom", showarrow: false, text: `peak: ${pool.peak.size}` }] : [],
  });
}

function choose() {
  pool = data.pools[device.selectedIndex];
  view = null;
  byId("headline").textContent = pool.headline;
  const variety = parts => new Set(pool.modules.map(name => cutTo(name, parts))).size;
  depth.value = [1, 2, 3, 4, 5, 6].find(parts => variety(parts) >= Math.min(6, variety(Infinity))) ?? 6;
  showTable(byId("alive"), pool.alive, { rowsInPage: 15 });
  showTable(byId("kept"), pool.kept, { rowsInPage: 15 });
  return draw();
}

byId("memory").hidden = !data.pools.length;
device.hidden = data.pools.length < 2;
for (const { name } of data.pools) device.add(new Option(name));
device.onchange = choose;
depth.onchange = draw;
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
