// The table under the answer. Each test is in one row of each view, so the rows add up to the sentence.
const matrix = document.getElementById("matrix");
// Counting is cheap and drawing is not, so only so many rows are drawn until more are asked for.
const PAGE = 60;
const FEW = 30;
const WORST_FIRST = ["failed", "mended", "not run", "passed", "excused", undefined];

const rowLink = (href, key, attributes, ...text) => element("a", { href, "data-row": key, ...attributes }, ...text);
const row = (kind, name, values) => element("tr", { class: kind }, element("th", { class: "name", scope: "row" }, name), ...values);
const noTest = () => element("td", { class: "quiet" }, "no test");

function headRow(runs, by) {
  const heading = (run) => element("th", { scope: "col" }, `${run.title} `, kindOf(run), element("small", {}, run.apart));
  return element("tr", {}, element("th", { scope: "col", class: "name" }, by), ...runs.map(heading));
}

function testRow(test, runs) {
  const id = data.ids[test];
  const name = id.includes("::") ? id.slice(id.indexOf("::") + 2) : id;
  const pieces = name.split(/(?<=[_:-])|(?=\[)/).flatMap((piece) => [piece, element("wbr", {})]);
  const cell = ({ standing }) => (standing ? element("td", {}, standingOf(standing)) : noTest());
  return row("test", rowLink(address({ test: id }), `test ${id}`, { title: id }, ...pieces), runs.map((run) => cell(cellOf(run, test))));
}

// The first of the items, and a row that asks for more. The address names a list once for each time it grew.
function paged(key, items, rowsOf, view, runs) {
  const more = view.getAll("more");
  const count = PAGE * (1 + 3 * more.filter((other) => other === key).length);
  const rows = items.slice(0, count).flatMap(rowsOf);
  if (count >= items.length) return rows;
  const link = rowLink(address({ more: [...more, key] }), `more ${key} ${count}`, {}, `Show more (${number(items.length - count)} left)`);
  return [...rows, row("more", link, runs.map(() => element("td", {})))];
}

function groupsOf({ runs, tests, question }, view, by) {
  const groups = data.views[by].names.map((name) => ({ name, tests: [], worst: WORST_FIRST.length }));
  const ranks = new Map(tests.map((test) => [test, Math.min(...runs.map((run) => WORST_FIRST.indexOf(cellOf(run, test).standing)))]));
  for (const test of tests.toSorted((one, other) => ranks.get(one) - ranks.get(other))) {
    const group = groups[data.views[by].rowOf[test]];
    group.tests.push(test);
    group.worst = Math.min(group.worst, ranks.get(test));
  }
  if (by !== "task") groups.sort((one, other) => one.worst - other.worst);
  // In the view of everything, a main task that was not tested says so.
  const isEverything = by === "task" && !question.terms.length && !["show", "group", "why"].some((name) => view.has(name));
  return groups.filter((group, place) => group.tests.length || (isEverything && place < data.mainTasks));
}

function drawTable(found, view) {
  const { runs, tests, isVerdict } = found;
  const by = Object.hasOwn(data.views, view.get("by")) ? view.get("by") : "task";
  const tab = (name) => rowLink(address({ by: name, open: [], more: [] }), `by ${name}`, { "aria-current": name === by }, `By ${name}`);
  document.getElementById("views").replaceChildren(...Object.keys(data.views).map(tab));
  document.getElementById("rows").hidden = !tests.length;

  const groups = tests.length ? groupsOf(found, view, by) : [];
  const open = view.has("open") || tests.length > FEW ? view.getAll("open").filter(Boolean) : groups.map(({ name }) => name);
  function groupRows({ name, tests }) {
    if (!tests.length) return [row("group", element("span", {}, name), runs.map(noTest))];
    const isOpen = open.includes(name);
    const toggled = isOpen ? open.filter((other) => other !== name) : [...open, name];
    const size = element("small", {}, testCount(tests.length));
    const link = rowLink(address({ open: [...toggled, ""] }), `group ${name}`, { "aria-expanded": isOpen }, `${name} `, size);
    const cell = (counts) => (sizeOf(counts) ? element("td", {}, isVerdict ? bar(counts) : "", ...countWords(counts)) : noTest());
    const values = runs.map((run) => cell(tally(run, tests)));
    return [row("group", link, values), ...(isOpen ? paged(name, tests, (test) => testRow(test, runs), view, runs) : [])];
  }
  matrix.tHead.replaceChildren(headRow(runs, by));
  matrix.tBodies[0].replaceChildren(...paged("rows", groups, groupRows, view, runs));
}
