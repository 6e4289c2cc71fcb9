const RED = "#c62f3e", GREEN = "#17794a", AMBER = "#a86500", BLUE = "#2563b8", GREY = "#66707d";
const TONES = new Map([
  [RED, ["slower", "newly fails", "failed", "error", "crashed", "timeout", "out-of-memory", "leaked"]],
  [GREEN, ["faster", "passed", "ok"]],
  [AMBER, ["inconclusive", "flaky", "not-run", "not-confirmed", "close", "vacuous"]],
].flatMap(([colour, tones]) => tones.map(tone => [tone, colour])));
const colourOf = tone => TONES.get(tone) ?? GREY;
const byId = id => document.getElementById(id);
const inOrder = new Intl.Collator(undefined, { numeric: true }).compare;

// Strings among the children become text nodes, never markup.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A table that filters and sorts all its rows, and draws one page of them.
function showTable(place, { columns, figures, rows }, options = {}) {
  const { onChange, onOpen, opened = [], rowsInPage = 50 } = options;
  let tone = null, page = 0, sorted = -1, descending = true, shown = rows;
  const open = new Set(opened);
  const search = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
  const count = element("span", { className: "count" });
  const turn = (text, step) => element("button", { onclick() { page += step; draw(); } }, text);
  const previous = turn("Previous", -1), next = turn("Next", 1), body = element("tbody");
  const tally = new Map();
  for (const row of rows) if (row.tone) tally.set(row.tone, (tally.get(row.tone) ?? 0) + 1);
  const chips = [...tally].map(([name, number]) => {
    const chip = element("button", { className: "tone", value: name }, `${number} ${name}`);
    chip.style.setProperty("--tone", colourOf(name));
    chip.onclick = () => { tone = tone === name ? null : name; select(); };
    return chip;
  });
  const isFigure = columns.map(title => figures.includes(title));
  const heads = columns.map((title, column) => element(
    "th", { className: isFigure[column] ? "figure" : "" },
    element("button", { onclick() {
      descending = sorted === column ? !descending : isFigure[column];
      sorted = column;
      select();
    } }, title),
  ));

  function compare(a, b) {
    const sign = descending ? -1 : 1, x = a.keys[sorted], y = b.keys[sorted];
    if (!isFigure[sorted]) return sign * inOrder(a.cells[sorted], b.cells[sorted]);
    return (x === null) - (y === null) || sign * (x - y);
  }

  function select() {
    const words = search.value.toLowerCase().split(/\s+/);
    shown = rows.filter(row => {
      row.text ??= row.cells.join(" ").toLowerCase();
      return (tone === null || row.tone === tone) && words.every(word => row.text.includes(word));
    });
    if (sorted >= 0) shown.sort(compare);
    for (const chip of chips) chip.ariaPressed = chip.value === tone;
    heads.forEach((head, column) => {
      head.ariaSort = column !== sorted ? null : descending ? "descending" : "ascending";
    });
    page = 0;
    draw();
    onChange?.(shown);
  }

  function drawRow(row) {
    const cells = row.cells.map((text, column) => element(
      "td", { className: isFigure[column] ? "figure" : text === row.tone ? "toned" : "" }, text,
    ));
    const line = element("tr", { className: "row", tabIndex: 0 }, ...cells);
    const detail = element("td", { colSpan: columns.length }), below = element("tr", {}, detail);
    line.style.setProperty("--tone", colourOf(row.tone));
    body.append(line, below);
    function fill() {
      detail.replaceChildren(...(open.has(row) && row.evidence ? [element("pre", {}, row.evidence)] : []));
      below.hidden = !open.has(row);
      if (open.has(row)) onOpen?.(row, detail);
      below.hidden = !detail.firstChild;
      line.ariaExpanded = !below.hidden;
    }
    line.onclick = () => { open.delete(row) || open.add(row); fill(); };
    line.onkeydown = event => event.key === "Enter" && line.onclick();
    fill();
  }

  function draw() {
    const first = page * rowsInPage, visible = shown.slice(first, first + rowsInPage);
    body.replaceChildren();
    visible.forEach(drawRow);
    count.textContent = shown.length ? `${first + 1} to ${first + visible.length} of ${shown.length}` : "No rows";
    previous.disabled = page === 0;
    next.disabled = first + rowsInPage >= shown.length;
    previous.hidden = next.hidden = shown.length <= rowsInPage;
  }

  search.oninput = select;
  place.replaceChildren(
    element("div", { className: "controls" }, search, ...chips, count, previous, next),
    element("div", { className: "scroll" }, element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body)),
  );
  select();
}
