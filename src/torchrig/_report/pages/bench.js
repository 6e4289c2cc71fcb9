const MOST_RATIOS = 30, MOST_SERIES = 10;
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "star", "hexagon", "pentagon", "bowtie", "hourglass"];
const rows = data.table.rows;
const variants = [...new Set(rows.map(row => row.variant).filter(Boolean))];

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

function drawAxis(place, cases, axis, swept) {
  const rest = row => [...swept.filter(each => each !== axis).map(each => `${each}=${row.params[each]}`), row.setting].join(" ").trim();
  const own = cases.filter(row => axis in row.params), series = [...groupBy(own.filter(row => row.ours || row.theirs), rest)];
  // Rivals are drawn together or not at all.
  const most = Math.max(1, Math.floor(MOST_SERIES / new Set(own.map(row => row.variant)).size));
  const values = cases.map(row => Number(row.params[axis] || NaN));
  const isNumeric = values.every(Number.isFinite);
  const isWide = numbers => numbers.length && numbers.every(each => each > 0) && numbers.reduce((a, b) => Math.max(a, b)) > 8 * numbers.reduce((a, b) => Math.min(a, b));
  const along = row => isNumeric ? Number(row.params[axis]) : plain(row.params[axis]);
  const traces = series.slice(0, most).flatMap(([others, rivals], number) => [...groupBy(rivals, row => row.variant)].flatMap(([variant, group]) => {
    if (isNumeric) group.sort((a, b) => a.params[axis] - b.params[axis]);
    const color = PALETTE[(variant ? variants.indexOf(variant) : number) % PALETTE.length], symbol = SYMBOLS[variant ? number : 0];
    return ["ours", "theirs"].filter(version => group.some(row => row[version])).map(version => {
      const points = group.filter(row => row[version]), isOurs = version === "ours";
      return {
        name: plain([variant, others, isOurs ? "" : "baseline"].filter(Boolean).join(" ") || (data.compared ? "new" : "time"), 60),
        mode: isNumeric ? "lines+markers" : "markers", line: { color, dash: isOurs ? "solid" : "dot" },
        marker: { color, symbol: isOurs ? symbol : `${symbol}-open`, size: 7 },
        x: points.map(along),
        y: points.map(row => row[version].time[0]),
        error_y: { ...whiskers(points.map(row => row[version].time)), color, visible: points.length <= 100 },
      };
    });
  }));
  const failed = own.filter(row => row.failed);
  if (failed.length) traces.push({
    name: "failed", mode: "markers", marker: { color: RED, symbol: "x", size: 10 }, yaxis: "y2", x: failed.map(along), y: failed.map(() => 0.96),
    hovertext: failed.map(row => `${wrapped(row.label)}<br>${row.failed}`), hoverinfo: "text",
  });
  const cut = series.length > most ? `<br>${most} of ${series.length} settings; filter for others` : "";
  const ticks = [...new Set(values)];
  chart(place, traces, {
    showlegend: traces.length > 1, yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    xaxis: {
      title: { text: plain(axis) + cut }, type: !isNumeric ? "category" : isWide(values) ? "log" : "linear",
      ...(isNumeric && ticks.length <= 10 ? { tickvals: ticks } : {}),
    },
    yaxis: { ...SECONDS, type: isWide(cases.flatMap(row => (row.ours ?? row.theirs)?.time[0] ?? [])) ? "log" : "linear", rangemode: "tozero" },
  });
}

function drawSweeps(shown) {
  const sweptAxes = cases => [...new Set(cases.flatMap(row => Object.keys(row.params)))]
    .filter(axis => new Set(cases.map(row => row.params[axis])).size > 1);
  const benchmarks = new Map([...groupBy(shown.filter(row => row.ours || row.theirs || row.failed), row => row.name)]
    .filter(([, cases]) => sweptAxes(cases).length));
  const choice = byId("benchmark"), before = choice.value, place = byId("sweeps");
  byId("sweeps-section").hidden = !benchmarks.size;
  choice.replaceChildren();
  for (const name of benchmarks.keys()) choice.add(new Option(name, name, false, name === before));
  choice.onchange = () => {
    const cases = benchmarks.get(choice.value) ?? [], swept = sweptAxes(cases);
    for (const old of place.children) Plotly.purge(old);
    place.replaceChildren(...swept.map(() => element("div")));
    swept.forEach((axis, number) => drawAxis(place.children[number], cases, axis, swept));
  };
  choice.onchange();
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
