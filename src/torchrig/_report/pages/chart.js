const PALETTE = ["#2563b8", "#e07b22", "#2f9463", "#b8478f", "#7a5bc7", "#1c9bb0", "#a38a12", "#c94545", "#5f7f2a", "#8a5a44"];
const SECONDS = { ticksuffix: "s", exponentformat: "SI", minexponent: 0 };

const NARROW = innerWidth < 600;

function sizeOf(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, Number(bytes.toPrecision(3)))) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// Plotly reads tags, links among them, in any label.
function plain(text, longest = NARROW ? 20 : 60) {
  const cut = text.length > longest ? `${text.slice(0, longest / 2)}\u2026${text.slice(1 - longest / 2)}` : text;
  return cut.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// A hover that is wider than its chart would be cut.
const wrapped = text => (text.slice(0, 400).match(/[^]{1,40}/gu) ?? []).map(part => plain(part, Infinity)).join("<br>");

function chart(place, traces, layout) {
  const axis = given => ({ automargin: true, gridcolor: FAINT, zeroline: false, ...given });
  return Plotly.react(place, traces, {
    height: 320,
    margin: { t: 24, r: 16, b: 40, l: 56 },
    font: { family: "system-ui, sans-serif", size: 12, color: INK },
    paper_bgcolor: PAPER, plot_bgcolor: PAPER,
    hoverlabel: { namelength: -1 },
    hovermode: "closest",
    showlegend: false,
    ...layout,
    ...(NARROW ? { legend: { orientation: "h", x: 0, y: 0, yref: "container", yanchor: "bottom" } } : {}),
    xaxis: axis(layout.xaxis),
    yaxis: axis(layout.yaxis),
  }, { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "zoom2d", "pan2d", "autoScale2d"]] });
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// Each interval is [middle, low, high].
const whiskers = intervals => ({
  type: "data", symmetric: false, thickness: 1.5, width: 3,
  array: intervals.map(([middle, , high]) => high - middle),
  arrayminus: intervals.map(([middle, low]) => middle - low),
});

function barChart(place, rows, column, xaxis) {
  const positions = rows.map((_, position) => position);
  chart(place, [{
    type: "bar", orientation: "h", x: rows.map(row => row.keys[column]), y: positions,
    marker: { color: rows.map(row => colourOf(row.tone)) },
    hovertext: rows.map(row => `${wrapped(row.cells[0])}<br>${row.cells[column]}`), hoverinfo: "text",
  }], {
    height: 80 + 22 * rows.length, xaxis,
    yaxis: { tickvals: positions, ticktext: rows.map(row => plain(row.cells[0], NARROW ? 20 : 44)), autorange: "reversed" },
  });
}
