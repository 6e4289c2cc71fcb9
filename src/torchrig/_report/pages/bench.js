const MOST_RATIOS = 30;
const rows = data.table.rows;

function drawRatios(shown) {
  const compared = shown.filter(row => row.ratio), change = row => Math.abs(Math.log(row.ratio[0]));
  const isClear = row => row.tone === "slower" || row.tone === "faster";
  const drawn = [...compared].sort((a, b) => isClear(b) - isClear(a) || change(b) - change(a))
    .slice(0, MOST_RATIOS).sort((a, b) => b.ratio[0] - a.ratio[0]);
  byId("ratios-hint").textContent = `Time over the ${data.compared ? "baseline" : "first variant"}'s. The band is the margin.`
    + (drawn.length < compared.length ? ` These are the ${drawn.length} largest changes among the table's ${compared.length}.` : "");
  const traces = [...groupBy(drawn, row => row.tone)].map(([tone, group]) => ({
    mode: "markers", name: tone, marker: { color: colourOf(tone), size: 9 },
    x: group.map(row => row.ratio[0]), y: group.map(row => drawn.indexOf(row)),
    error_x: { ...whiskers(group.map(row => row.ratio)), color: colourOf(tone) },
    hovertext: group.map(row => wrapped(row.label)), hoverinfo: "x+text+name",
  }));
  // One very wide interval must not squeeze the rest.
  const ends = drawn.flatMap(({ ratio: [middle, low, high] }) => [Math.max(low, middle / 1.25), Math.min(high, middle * 1.25)]);
  const band = [1 / (1 + data.margin), 1 + data.margin];
  const range = [Math.min(...band, ...ends) / 1.02, Math.max(...band, ...ends) * 1.02];
  const across = { yref: "paper", y0: 0, y1: 1, layer: "below" };
  chart(byId("ratios"), traces, {
    height: 90 + 22 * drawn.length, showlegend: true, legend: { x: 1.01, y: 1 },
    xaxis: { type: "log", range: range.map(Math.log10), ticksuffix: "x", tickformat: ".3~g", hoverformat: ".3f" },
    yaxis: {
      tickvals: drawn.map((_, position) => position), ticktext: drawn.map(row => plain(row.label)),
      range: [drawn.length - 0.4, -0.6],
    },
    shapes: [
      { ...across, type: "rect", x0: band[0], x1: band[1], fillcolor: FAINT, line: { width: 0 } },
      { ...across, type: "line", x0: 1, x1: 1, line: { color: GREY, width: 1 } },
    ],
  });
}

function drawDistribution(row, place) {
  const versions = [["baseline", row.theirs, GREY], ["new", row.ours, BLUE]].filter(([, version]) => version);
  if (!versions.length) return;
  const traces = versions.map(([name, { boxes }, color]) => {
    const [lowerfence, q1, median, q3, upperfence] = [0, 1, 2, 3, 4].map(at => boxes.map(box => box[at]));
    const x = boxes.map((_, number) => number + 1);
    return { type: "box", name, marker: { color }, line: { width: 1 }, x, lowerfence, q1, median, q3, upperfence };
  });
  chart(place.appendChild(element("div", { className: "distribution" })), traces, {
    height: 240, boxmode: "group", showlegend: versions.length > 1,
    xaxis: { title: { text: "process" }, type: "category" }, yaxis: SECONDS,
  });
}

const hasRatios = rows.some(row => row.ratio);
byId("ratios-section").hidden = !hasRatios;
showTable(byId("cases"), data.table, {
  onOpen: drawDistribution,
  opened: rows.filter(row => row.isNew || row.tone === "slower").slice(0, 1),
  onChange(shown) {
    if (hasRatios) drawRatios(shown);
    drawSweeps(shown);
  },
});
