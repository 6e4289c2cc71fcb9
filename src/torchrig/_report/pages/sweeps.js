// Each benchmark's time against the arguments that vary.
const MOST_SERIES = 10, MOST_TICKS = 10;
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "star", "hexagon", "pentagon", "bowtie", "hourglass"];
const GOLDEN_ANGLE = 137.5;

const distinct = values => [...new Set(values)];
const colourNumber = number => PALETTE[number] ?? `hsl(${Math.round(number * GOLDEN_ANGLE % 360)}, 55%, ${35 + 10 * (number % 4)}%)`;
const isWide = numbers => numbers.length > 0 && numbers.every(each => each > 0)
  && numbers.reduce((a, b) => Math.max(a, b)) > 8 * numbers.reduce((a, b) => Math.min(a, b));
const isTimed = row => row.ours || row.theirs;
const settingOf = (row, names) => names.filter(name => name in row.params).map(name => `${name}=${row.params[name]}`).join(" ");

// An axis has the arguments that its position decides, and the `others`, which tell its curves apart.
function axesOf(cases) {
  const swept = distinct(cases.flatMap(row => Object.keys(row.params))).filter(name => distinct(cases.map(row => row.params[name])).length > 1);
  const decides = (name, other) => [...groupBy(cases, row => row.params[name]).values()]
    .every(group => group.every(row => row.params[other] === group[0].params[other]));
  const isNumber = name => cases.every(row => Number.isFinite(Number(row.params[name] || NaN)));
  const axes = [];
  for (const name of [...swept.filter(isNumber), ...swept.filter(name => !isNumber(name))]) {
    const names = [name, ...swept.filter(other => other !== name && decides(name, other))];
    if (!axes.some(axis => axis.names.includes(name) && names.includes(axis.names[0]))) {
      const title = names.length > 1 ? `${name}, and with it ${names.slice(1).join(", ")}` : name;
      axes.push({ title, names, others: swept.filter(other => !names.includes(other)), isNumeric: isNumber(name), at: row => row.params[name] });
    }
  }
  const hasACurve = axis => [...groupBy(cases, row => settingOf(row, axis.others)).values()].some(group => distinct(group.map(axis.at)).length > 1);
  const useful = axes.filter(hasACurve).sort((a, b) => swept.indexOf(a.names[0]) - swept.indexOf(b.names[0]));
  if (useful.length || !swept.length) return useful;
  return [{ title: swept.join(", "), names: swept, others: [], isNumeric: false, at: row => swept.map(name => row.params[name]).join(", ") }];
}

function curvesOf(group, along, style, name, isNumeric) {
  return ["ours", "theirs"].filter(version => group.some(row => row[version])).map(version => {
    const points = group.filter(row => row[version]).sort((a, b) => along(a) - along(b)), isOurs = version === "ours";
    return {
      name: plain([name, isOurs ? "" : "baseline"].filter(Boolean).join(" ") || (data.compared ? "new" : "time"), 60),
      mode: isNumeric ? "lines+markers" : "markers", line: { color: style.color, dash: isOurs ? "solid" : "dot" },
      marker: { color: style.color, symbol: isOurs ? style.symbol : `${style.symbol}-open`, size: 7 },
      x: points.map(along),
      y: points.map(row => row[version].time[0]),
      error_y: { ...whiskers(points.map(row => row[version].time)), color: style.color, visible: points.length <= 100 },
      hovertext: points.map(row => wrapped(isOurs ? row.label : `${row.label}, baseline`)), hoverinfo: "y+text",
    };
  });
}

// Crosses lie in a strip above the curves, where none can be taken for a point of another's.
function crossesOf(failed, along, colourOfVariant) {
  return [...groupBy(failed, row => row.variant)].map(([variant, group], line) => ({
    name: plain(`${variant} failed`.trim(), 60), mode: "markers", yaxis: "y2", x: group.map(along), y: group.map(() => line),
    marker: { color: variant ? colourOfVariant(variant) : RED, symbol: "x", size: 10 },
    hovertext: group.map(row => `${wrapped(row.label)}<br>${row.failed}`), hoverinfo: "text",
  }));
}

function drawAxis(place, cases, axis, variants) {
  const own = cases.filter(row => axis.at(row) !== undefined), values = distinct(own.map(axis.at));
  const positions = new Map(values.map((value, position) => [value, axis.isNumeric ? Number(value) : position]));
  const along = row => positions.get(axis.at(row)), ticks = [...positions.values()];
  const series = [...groupBy(own.filter(isTimed), row => `${settingOf(row, axis.others)} ${row.setting}`.trim())];
  // Rivals are drawn together or not at all.
  const most = Math.max(1, Math.floor(MOST_SERIES / distinct(own.map(row => row.variant)).length));
  const colourOfVariant = variant => colourNumber(variants.indexOf(variant));
  const curves = series.slice(0, most).flatMap(([others, rivals], number) => [...groupBy(rivals, row => row.variant)].flatMap(([variant, group]) => {
    const style = variant ? { color: colourOfVariant(variant), symbol: SYMBOLS[number] } : { color: colourNumber(number), symbol: SYMBOLS[0] };
    return curvesOf(group, along, style, `${variant} ${others}`.trim(), axis.isNumeric);
  }));
  const crosses = crossesOf(own.filter(row => row.failed), along, colourOfVariant);
  const strip = Math.min(0.4, 0.07 * crosses.length);
  const cut = series.length > most ? `<br>${most} of ${series.length} settings; filter for others` : "";
  const labels = { tickvals: ticks, ticktext: values.map(value => plain(value)) };
  chart(place, [...curves, ...crosses], {
    showlegend: curves.length + crosses.length > 1,
    yaxis2: { domain: [1 - strip, 1], range: [-0.6, crosses.length - 0.4], visible: false, fixedrange: true },
    xaxis: {
      title: { text: plain(axis.title, 60) + cut }, type: axis.isNumeric && isWide(ticks) ? "log" : "linear",
      ...(!axis.isNumeric || ticks.length <= MOST_TICKS ? labels : {}),
    },
    yaxis: {
      ...SECONDS, domain: [0, 1 - strip], rangemode: "tozero",
      type: isWide(own.flatMap(row => (row.ours ?? row.theirs)?.time[0] ?? [])) ? "log" : "linear",
    },
  });
}

function drawSweeps(shown) {
  const asDeclared = shown.filter(row => isTimed(row) || row.failed).sort((a, b) => a.order - b.order);
  const varies = cases => distinct(cases.map(row => JSON.stringify(row.params))).length > 1;
  const benchmarks = new Map([...groupBy(asDeclared, row => row.name)].filter(([, cases]) => varies(cases)));
  const choice = byId("benchmark"), before = choice.value, place = byId("sweeps");
  byId("sweeps-section").hidden = !benchmarks.size;
  choice.replaceChildren();
  for (const name of benchmarks.keys()) choice.add(new Option(name, name, false, name === before));
  choice.onchange = () => {
    const cases = benchmarks.get(choice.value) ?? [], axes = axesOf(cases);
    // A variant keeps its colour whatever the filter hides.
    const every = data.table.rows.filter(row => row.name === choice.value).sort((a, b) => a.order - b.order);
    const variants = distinct(every.map(row => row.variant).filter(Boolean));
    for (const old of place.children) Plotly.purge(old);
    place.replaceChildren(...axes.map(() => element("div")));
    axes.forEach((axis, number) => drawAxis(place.children[number], cases, axis, variants));
  };
  choice.onchange();
}
