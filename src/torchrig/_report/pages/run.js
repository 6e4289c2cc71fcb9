const MOST_RANKED = 10;
const { columns, rows } = data.tests;
const WORKER = columns.indexOf("worker"), TIME = columns.indexOf("time");
const ran = rows.filter(row => row.start !== null);

for (const name of ["failures", "pollution", "leaks", "tolerances"]) {
  byId(`${name}-section`).hidden = !data[name].rows.length;
  showTable(byId(name), data[name], { opened: name === "pollution" ? [] : data[name].rows.slice(0, 1) });
}

const closest = data.tolerances.rows.slice(0, 2 * MOST_RANKED);
if (closest.length) {
  barChart(byId("shares"), closest, 1, { range: [0, 2] });
  Plotly.relayout(byId("shares"), { shapes: [{ type: "line", x0: 1, x1: 1, yref: "paper", y0: 0, y1: 1, line: { color: INK } }] });
}

// A trace draws all its tests as one broken line, which stays quick however many there are.
const workers = [...new Set(ran.map(row => row.cells[WORKER]))].sort(inOrder);
const segments = [...groupBy(ran, row => row.tone)].sort((a, b) => b[1].length - a[1].length).map(([tone, group]) => ({
  name: tone, mode: group.length <= 1000 ? "lines+markers" : "lines", hoverinfo: "text+name",
  line: { color: colourOf(tone), width: 16, simplify: false },
  marker: { symbol: "line-ns", size: 16, line: { color: colourOf(tone), width: 1.5 } },
  x: group.flatMap(row => [row.start, row.start + row.keys[TIME], null]),
  y: group.flatMap(row => Array(3).fill(workers.indexOf(row.cells[WORKER]))),
  hovertext: group.flatMap(row => Array(3).fill(`${wrapped(row.cells[0])}<br>${row.cells[TIME]}`)),
}));
chart(byId("timeline"), segments, {
  height: 110 + 28 * workers.length, showlegend: true, legend: { orientation: "h", y: 1, yanchor: "bottom" },
  xaxis: { ticksuffix: " s", rangemode: "tozero" },
  yaxis: {
    tickvals: workers.map((_, position) => position), ticktext: workers.map(name => plain(name)),
    range: [workers.length - 0.4, -0.6], fixedrange: true,
  },
});

const rankings = data.tests.figures.map(title => {
  const place = element("div"), heading = title === "time" ? "Slowest" : `Hungriest, by ${title}`;
  byId("rankings").append(element("section", {}, element("h2", {}, heading), place));
  return [place, columns.indexOf(title)];
});
for (const [place, column] of rankings) {
  const top = ran.filter(row => row.keys[column] !== null).sort((a, b) => b.keys[column] - a.keys[column]);
  const unit = column === TIME ? SECONDS : { ...SECONDS, ticksuffix: "B" };
  barChart(place, top.slice(0, MOST_RANKED), column, unit);
}
showTable(byId("tests"), data.tests);
