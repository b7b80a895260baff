// The answer in words, and the table under it.
// Counting is cheap and drawing is not, so only so many rows are drawn until more are asked for.
const PAGE = 100;
const matrix = document.getElementById("matrix");
// How many rows are drawn of each open feature, and under "" how many features.
const drawn = new Map();

function answerFor(column, tests) {
  const [, stock, patched] = tally(column, tests);
  const figures = ({ passed, failed, all }) => `${number(passed)} pass, ${number(failed)} fail, ${number(all - passed - failed)} do not run`;
  const seen = column.kind === "hardware" ? "Seen on real hardware." : "Not seen on real hardware.";
  const words = tests.length ? `${number(tests.length)} tests. Patched: ${figures(patched)}. Stock: ${figures(stock)}. ${seen}` : "no test matches.";
  return element("p", { class: tone(patched.passed, patched.failed) }, element("b", {}, labelOf(column)), `, torch ${column.torch}: ${words}`);
}

function headRows(columns) {
  const heading = (column) =>
    element("th", { colspan: 3, scope: "colgroup", class: "first" }, `${column.title} `, kindOf(column), element("small", {}, column.line));
  const modes = () => MODES.map((mode, place) => element("th", { scope: "col", class: place ? "" : "first" }, mode));
  const corner = element("th", { rowspan: 2, scope: "col", class: "name" }, "Passed, of all");
  return [element("tr", {}, corner, ...columns.map(heading)), element("tr", {}, ...columns.flatMap(modes))];
}

function row(kind, name, cells) {
  const values = cells.map(([text, style], place) => element("td", { class: place % 3 ? style : `${style} first` }, text));
  return element("tr", { class: kind }, element("th", { class: "name", scope: "row" }, name), ...values);
}

function tallyRow(kind, name, columns, tests) {
  const cell = ({ passed, failed, all }) => [all ? `${passed}/${all}` : "–", tone(passed, failed)];
  return row(kind, name, columns.flatMap((column) => tally(column, tests).map(cell)));
}

function testRow(index, columns) {
  const id = data.ids[index];
  const name = id.includes("::") ? id.slice(id.indexOf("::") + 2) : id;
  const pieces = name.split(/(?<=[_:[-])/).flatMap((piece) => [piece, element("wbr", {})]);
  const link = element("a", { href: address({ test: id }), "data-row": `test ${id}`, title: id }, ...pieces);
  const statuses = columns.flatMap(({ cells }) => [CPU, STOCK, PATCHED].map((mode) => cells[index]?.[mode]));
  return row("test", link, statuses.map((status) => [data.statuses[status] ?? "–", toneOf(status)]));
}

// The first of the items, and a row that asks for more.
function paged(key, items, rowsOf, columns) {
  const count = drawn.get(key) ?? PAGE;
  const rows = items.slice(0, count).flatMap(rowsOf);
  if (count >= items.length) return rows;
  const button = element("button", { "data-row": `more ${key}` }, `Show more (${number(items.length - count)} left)`);
  button.onclick = () => {
    const place = button.closest("tr").sectionRowIndex;
    drawn.set(key, count + 2 * PAGE);
    show();
    matrix.querySelector(`tbody tr:nth-child(n + ${place + 1}) [data-row]`).focus();
  };
  return [...rows, row("more", button, columns.flatMap(() => MODES.map(() => ["", ""])))];
}

function drawTable({ columns, matches }, open) {
  const featureRows = ({ feature: { key, name, suite }, tests }, place) => {
    const toggled = open.includes(key) ? open.filter((other) => other !== key) : [...open, key];
    const attributes = { href: address({ open: [...toggled, ""] }), "data-row": `feature ${key}`, "aria-expanded": open.includes(key) };
    const rows = [tallyRow("feature", element("a", attributes, name), columns, tests)];
    if (suite !== matches[place - 1]?.feature.suite) {
      const ofSuite = matches.filter(({ feature }) => feature.suite === suite).flatMap((match) => match.tests);
      rows.unshift(tallyRow("suite", element("span", {}, suite), columns, ofSuite));
    }
    return open.includes(key) ? [...rows, ...paged(key, tests, (index) => testRow(index, columns), columns)] : rows;
  };
  matrix.tHead.replaceChildren(...headRows(columns));
  matrix.tBodies[0].replaceChildren(...paged("", matches, featureRows, columns));
}
