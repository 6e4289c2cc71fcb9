const darkness = matchMedia("(prefers-color-scheme: dark)");
darkness.onchange = () => location.reload();  // The charts take their colours only once.
const [RED, GREEN, AMBER, BLUE, GREY, INK, PAPER, FAINT] = ["red", "green", "amber", "blue", "faint", "ink", "paper", "line"]
  .map(name => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim());
const TONES = new Map([
  [RED, ["slower", "more memory", "newly fails", "runs on baseline only", "unknown", "failed", "error", "crashed", "timeout", "out-of-memory", "leaked"]],
  [GREEN, ["faster", "less memory", "passed", "ok"]],
  [AMBER, ["inconclusive", "stepped", "flaky", "not-run", "not-confirmed", "close", "vacuous"]],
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

function copyable(command) {
  const text = element("code", {}, command), button = element("button", {}, "Copy");
  button.onclick = () => {
    getSelection().selectAllChildren(text);
    // Unlike navigator.clipboard, this works wherever the page is served from.
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  };
  return element("div", { className: "command" }, button, text);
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
    if (search.value || tone || history.state?.[place.id]) remember();
    draw();
    onChange?.(shown);
  }

  function drawRow(row) {
    const cells = row.cells.map((text, column) => element(
      "td", { className: isFigure[column] ? "figure" : text === row.tone ? "toned" : "" }, element("div", {}, text),
    ));
    const line = element("tr", { className: row.isNew ? "row new" : "row", tabIndex: 0 }, ...cells);
    const detail = element("div", { className: "detail" });
    const below = element("tr", {}, element("td", { colSpan: columns.length }, detail));
    line.style.setProperty("--tone", colourOf(row.tone));
    body.append(line, below);
    function fill() {
      detail.replaceChildren();
      line.classList.toggle("opened", open.has(row));
      if (open.has(row) && row.command) detail.append(copyable(row.command));
      if (open.has(row) && row.evidence) detail.append(element("pre", { tabIndex: 0 }, row.evidence));
      below.hidden = !open.has(row);
      if (open.has(row)) onOpen?.(row, detail);
      below.hidden = !detail.firstChild;
      line.ariaExpanded = !below.hidden;
    }
    const toggle = () => { open.delete(row) || open.add(row); fill(); };
    line.addEventListener("click", () => line.contains(getSelection().anchorNode) && !getSelection().isCollapsed || toggle());
    line.addEventListener("keydown", event => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      toggle();
    });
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

  // A change of theme loads the page again, and the history's entry outlasts that.
  const remember = () => history.replaceState({ ...history.state, [place.id]: [search.value, tone] }, "");
  [search.value, tone] = history.state?.[place.id] ?? ["", null];
  search.oninput = select;
  place.replaceChildren(
    element("div", { className: "controls" }, search, ...chips, count, previous, next),
    element("div", { className: "scroll" }, element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body)),
  );
  select();
}
