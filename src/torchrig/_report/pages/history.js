const MOST_TICKS = NARROW ? 3 : 6;
const MEMORY_NAMES = { peak: "peak", held: "held", gain: "gain a call" };
const ALONG_THE_TOP = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
const commitAt = position => wrapped(data.commits[position][1]);

function commitAxis() {
  const stride = Math.ceil(data.commits.length / MOST_TICKS);
  const tickvals = [...data.commits.keys()].filter(position => position % stride === 0);
  return { tickvals, ticktext: tickvals.map(position => plain(data.commits[position][0])), range: [-0.5, data.commits.length - 0.5] };
}

// Each mark is a line across its chart, with a triangle on top that says what stepped.
function marked(marks) {
  const colours = marks.map(mark => colourOf(mark.tone));
  const trace = {
    name: "step", mode: "markers", yaxis: "y2", showlegend: false, x: marks.map(mark => mark.at), y: marks.map(() => 0.97),
    marker: { symbol: "triangle-down", size: 11, color: colours },
    hovertext: marks.map(mark => `${commitAt(mark.at)}<br>${wrapped(mark.text)}`), hoverinfo: "text",
  };
  const shapes = marks.map((mark, number) => ({
    type: "line", layer: "below", yref: "paper", x0: mark.at, x1: mark.at, y0: 0, y1: 1, line: { color: colours[number], width: 1, dash: "dot" },
  }));
  return [trace, { shapes, xaxis: commitAxis(), yaxis2: ALONG_THE_TOP }];
}

function drawTime(place, { curves: { at, times, marks, failedAt }, isChained }) {
  const [steps, layout] = marked(marks.filter(mark => mark.ofTime));
  const edge = end => ({ mode: "lines", x: at, y: times.map(time => time[end]), line: { width: 0 }, hoverinfo: "skip" });
  const middles = times.map(([middle]) => middle);
  const failures = {
    name: "failed", mode: "markers", yaxis: "y2", x: failedAt, y: failedAt.map(() => 0.9), marker: { color: RED, symbol: "x", size: 9 },
    hovertext: failedAt.map(position => `${commitAt(position)}<br>failed`), hoverinfo: "text",
  };
  const curve = {
    name: "time", mode: "lines+markers", x: at, y: middles, line: { color: BLUE }, marker: { size: 4 },
    hovertext: at.map(commitAt), hoverinfo: "y+text",
  };
  // A wide interval must not flatten the curve.
  const range = [Math.min(...middles) / 1.1, Math.max(...middles) * 1.1];
  chart(place, [edge(1), { ...edge(2), fill: "tonexty", fillcolor: FAINT }, curve, steps, failures], {
    ...layout, yaxis: { ...SECONDS, range, title: { text: isChained ? "time, from paired ratios" : "time" } },
  });
}

function drawMemory(place, { curves: { at, memory, marks } }) {
  const [steps, layout] = marked(marks.filter(mark => mark.ofMemory));
  const traces = Object.entries(MEMORY_NAMES).map(([figure, name], number) => ({
    name, mode: "lines", x: at, y: memory[figure], line: { color: PALETTE[number], shape: "hv" },
    hovertext: at.map((position, point) => `${commitAt(position)}<br>${sizeOf(memory[figure][point] ?? 0)}`), hoverinfo: "text+name",
  }));
  chart(place, [...traces.filter(trace => trace.y.some(Boolean)), steps], {
    ...layout, showlegend: true, legend: { orientation: "h", y: 1.15 },
    yaxis: { ticksuffix: "B", exponentformat: "SI", rangemode: "tozero", title: { text: "memory" } },
  });
}

function drawCase(row, detail) {
  const hasMemory = Object.values(row.curves.memory).some(sizes => sizes.some(Boolean));
  const charts = [row.curves.at.length && drawTime, hasMemory && drawMemory].filter(Boolean);
  const places = charts.map(() => element("div"));
  detail.append(element("div", { className: "grid" }, ...places));
  charts.forEach((draw, number) => draw(places[number], row));
}

const cases = data.cases.rows;
showTable(byId("cases"), data.cases, { onOpen: drawCase, opened: [cases.find(row => row.tone === "stepped") ?? cases[0]] });
byId("steps-section").hidden = !data.steps.rows.length;
showTable(byId("steps"), data.steps);
