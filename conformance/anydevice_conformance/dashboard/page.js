// Results may be a stranger's, so every text enters the page as a text node.
const data = JSON.parse(document.getElementById("data").textContent);
const filters = document.getElementById("filters");
const body = document.querySelector("#matrix tbody");
const detail = document.getElementById("detail");

// Places in a cell. Those from MESSAGES on are indices into data.texts.
const [CPU, STOCK, PATCHED, VERDICT, MESSAGES, FIXES, REASON] = [0, 1, 2, 3, 4, 7, 8];
const MODES = ["CPU", "stock", "patched"];
// Counting is cheap and drawing is not, so only so many rows are drawn until more are asked for.
const PAGE = 100;
const PASS = data.statuses.indexOf("pass");
const isFailing = data.statuses.map((status) => data.failing.includes(status));
const lowerIds = data.ids.map((id) => id.toLowerCase());
const lowerTexts = data.texts.map((text) => text.toLowerCase());

let next = 0;
const features = data.features.map((feature) => ({
  ...feature,
  key: `${feature.suite}/${feature.name}`,
  start: next,
  end: (next += feature.size),
}));
// For each open feature, how many of its tests are drawn.
const opened = new Map();
let featuresDrawn = PAGE;
let matches = [];
let appliedFilters = null;

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// The address holds the filters and the chosen row, so any view can be linked to.
function address(row = {}) {
  const entries = [...new FormData(filters), ...Object.entries(row)].filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`;
}

function wordTest(word) {
  const inTexts = lowerTexts.map((text) => text.includes(word));
  const anyText = inTexts.includes(true);
  const inCell = (cell) => cell?.some((text, place) => place >= MESSAGES && inTexts[text]);
  return (index, feature) =>
    lowerIds[index].includes(word) ||
    feature.includes(word) ||
    (anyText && data.columns.some((column) => inCell(column.cells[index])));
}

function findMatches() {
  const { q, suite, show } = Object.fromEntries(new FormData(filters));
  const words = q.toLowerCase().split(/\s+/).filter(Boolean).map(wordTest);
  const shown = data.verdicts.map((name) => name === show || (show === "unexpected" && data.unexpected.includes(name)));
  const isShown = (index) => !show || data.columns.some((column) => shown[column.cells[index]?.[VERDICT]]);
  return features
    .filter((feature) => !suite || feature.suite === suite)
    .map((feature) => {
      const name = feature.name.toLowerCase();
      const tests = [];
      for (let index = feature.start; index < feature.end; index++) {
        if (isShown(index) && words.every((word) => word(index, name))) tests.push(index);
      }
      return { feature, tests, tallies: tally(tests) };
    })
    .filter((match) => match.tests.length);
}

// [passed, failed] for stock and patched in each column.
function tally(tests) {
  return data.columns.flatMap(({ cells }) =>
    [STOCK, PATCHED].map((mode) => {
      let [passed, failed] = [0, 0];
      for (const index of tests) {
        const status = cells[index]?.[mode];
        if (status === PASS) passed++;
        else if (isFailing[status]) failed++;
      }
      return [passed, failed];
    }),
  );
}

function tone(passed, failed) {
  if (!failed) return passed ? "good" : "none";
  return passed > failed ? "mixed" : "bad";
}

const toneOf = (status) => tone(status === PASS, isFailing[status]);

function row(kind, name, cells) {
  const values = cells.map(([text, style], place) => element("td", { class: place % 2 ? style : `${style} first` }, text));
  return element("tr", { class: kind }, element("th", { class: "name", scope: "row" }, name), ...values);
}

function tallyRow(kind, name, tallies) {
  const cell = ([passed, failed]) => [passed + failed ? `${passed}/${passed + failed}` : "–", tone(passed, failed)];
  return row(kind, name, tallies.map(cell));
}

function testRow(index) {
  const id = data.ids[index];
  const name = id.includes("::") ? id.slice(id.indexOf("::") + 2) : id;
  const link = element("a", { href: address({ test: id }), "data-row": `test ${id}`, title: id }, name);
  const cells = data.columns.flatMap(({ cells }) =>
    [STOCK, PATCHED].map((mode) => [data.statuses[cells[index]?.[mode]] ?? "–", toneOf(cells[index]?.[mode])]),
  );
  return row("test", link, cells);
}

function moreRow(key, left, drawMore) {
  const button = element("button", { "data-row": `more ${key}` }, `Show more (${left.toLocaleString("en")} left)`);
  button.onclick = () => {
    const place = button.closest("tr").sectionRowIndex;
    drawMore();
    draw();
    body.querySelector(`tr:nth-child(n + ${place + 1}) [data-row]`).focus();
  };
  return row("more", button, data.columns.flatMap(() => [["", ""], ["", ""]]));
}

function featureRows({ feature, tests, tallies }) {
  const { key } = feature;
  const drawn = opened.get(key) ?? 0;
  const attributes = { href: address({ feature: key }), "data-row": `feature ${key}`, "aria-expanded": drawn > 0 };
  const link = element("a", attributes, feature.name);
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    if (!opened.delete(key)) opened.set(key, PAGE);
    history.replaceState(null, "", address({ feature: opened.has(key) && key }));
    draw();
    focusRow(`feature ${key}`);
  };
  const rows = [tallyRow("feature", link, tallies), ...tests.slice(0, drawn).map(testRow)];
  if (drawn && drawn < tests.length) {
    rows.push(moreRow(key, tests.length - drawn, () => opened.set(key, drawn + 2 * PAGE)));
  }
  return rows;
}

function suiteRow(suite) {
  const sums = matches
    .filter((match) => match.feature.suite === suite)
    .map((match) => match.tallies)
    .reduce((sum, tallies) => sum.map(([passed, failed], place) => [passed + tallies[place][0], failed + tallies[place][1]]));
  return tallyRow("suite", element("span", {}, suite), sums);
}

function draw() {
  const rows = matches.slice(0, featuresDrawn).flatMap((match, place) => {
    const startsSuite = match.feature.suite !== matches[place - 1]?.feature.suite;
    return [...(startsSuite ? [suiteRow(match.feature.suite)] : []), ...featureRows(match)];
  });
  if (featuresDrawn < matches.length) {
    rows.push(moreRow("", matches.length - featuresDrawn, () => (featuresDrawn += 2 * PAGE)));
  }
  body.replaceChildren(...rows);
}

function focusRow(name) {
  [...body.querySelectorAll("[data-row]")].find((node) => node.dataset.row === name)?.focus();
}

function applyFilters() {
  if (appliedFilters === address()) return;
  appliedFilters = address();
  matches = findMatches();
  const count = matches.reduce((sum, match) => sum + match.tests.length, 0);
  opened.clear();
  featuresDrawn = PAGE;
  if (count <= PAGE / 2) for (const { feature } of matches) opened.set(feature.key, PAGE);
  document.getElementById("count").textContent = count
    ? `${count.toLocaleString("en")} of ${data.ids.length.toLocaleString("en")} tests`
    : "No test matches.";
}

function columnDetail(column, index) {
  const cell = column.cells[index];
  const quoted = `'${data.ids[index].replaceAll("'", "'\\''")}'`;
  const chips = MODES.map((mode, place) =>
    element("span", { class: `chip ${toneOf(cell[place])}` }, `${mode}: ${data.statuses[cell[place]]}`),
  );
  const messages = [...new Set(cell.slice(MESSAGES, FIXES))].filter(Boolean).flatMap((text) => {
    const modes = MODES.filter((_, place) => cell[MESSAGES + place] === text);
    return [element("small", {}, `Message, ${modes.join(" and ")}`), element("pre", { tabindex: 0 }, data.texts[text])];
  });
  return element(
    "section",
    {},
    element("h3", {}, `${column.label}: ${data.verdicts[cell[VERDICT]]}`),
    element("p", { class: "quiet" }, column.line),
    element("p", {}, ...chips),
    cell[FIXES] ? element("p", {}, "Mended by ", element("code", {}, data.texts[cell[FIXES]])) : "",
    cell[REASON] ? element("p", {}, `Listed as a known failure: ${data.texts[cell[REASON]]}`) : "",
    ...messages,
    element("small", {}, "To repeat it"),
    element("pre", { class: "command" }, `${column.command} --test ${quoted}`),
  );
}

function followAddress() {
  const wanted = new URLSearchParams(location.hash.slice(1));
  for (const field of filters.elements) {
    field.value = wanted.get(field.name) ?? "";
    if (field.selectedIndex < 0) field.value = "";
  }
  applyFilters();
  const index = data.ids.indexOf(wanted.get("test"));
  const place = matches.findIndex(
    ({ feature }) => feature.key === wanted.get("feature") || (feature.start <= index && index < feature.end),
  );
  if (place >= 0) {
    const { feature, tests } = matches[place];
    featuresDrawn = Math.max(featuresDrawn, place + 1);
    const reach = Math.min(tests.indexOf(index) + 1, 10 * PAGE);
    opened.set(feature.key, Math.max(opened.get(feature.key) ?? PAGE, reach));
  }
  draw();
  if (place >= 0) focusRow(`feature ${matches[place].feature.key}`);
  if (index < 0) return detail.close();
  focusRow(`test ${data.ids[index]}`);
  document.getElementById("detail-title").textContent = data.ids[index];
  const sections = data.columns.filter((column) => column.cells[index]).map((column) => columnDetail(column, index));
  document.getElementById("detail-body").replaceChildren(...sections);
  if (!detail.open) detail.showModal();
}

function onKey(event) {
  if (detail.open || event.ctrlKey || event.metaKey || event.altKey) return;
  const search = filters.elements.q;
  if (event.key === "/" && event.target !== search) {
    event.preventDefault();
    search.select();
  }
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const stops = [search, ...body.querySelectorAll("[data-row]")];
  if (step && stops.includes(event.target)) {
    event.preventDefault();
    stops[stops.indexOf(event.target) + step]?.focus();
  }
}

for (const suite of new Set(features.map((feature) => feature.suite))) {
  filters.elements.suite.add(new Option(suite, suite));
}
for (const verdict of data.verdicts.filter((name) => name !== "unexpected failure")) {
  filters.elements.show.add(new Option(verdict, verdict));
}
filters.onsubmit = (event) => event.preventDefault();
filters.oninput = () => {
  applyFilters();
  draw();
  history.replaceState(null, "", address());
};
detail.onclose = () => {
  const wanted = new URLSearchParams(location.hash.slice(1));
  if (detail.open || !wanted.has("test")) return;
  history.replaceState(null, "", address());
  focusRow(`test ${wanted.get("test")}`);
};
addEventListener("keydown", onKey);
addEventListener("hashchange", followAddress);
followAddress();
