// The results, and how to count them. They may be a stranger's, so every text enters the page as a text node.
const data = JSON.parse(document.getElementById("data").textContent);

const FIELDS = "standing why group verdict cpu stock patched cpuSaid stockSaid patchedSaid fixes symptoms known doubt".split(" ");
// A cell is one test in one run. It is empty if the run did not include the test.
const cells = data.cells.map((places) => Object.fromEntries(places.map((text, field) => [FIELDS[field], data.texts[text]])));
const cellOf = (run, test) => cells[run.cells[test]];
const allTests = data.ids.map((_, test) => test);

// The one count behind every sentence and row.
function tally(run, tests) {
  const counts = Object.fromEntries(data.standings.map((standing) => [standing, 0]));
  for (const test of tests) {
    const { standing } = cellOf(run, test);
    if (standing) counts[standing]++;
  }
  return counts;
}

const sizeOf = (counts) => Object.values(counts).reduce((sum, count) => sum + count);

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const number = (count) => count.toLocaleString("en");
const testCount = (count) => `${number(count)} ${count === 1 ? "test" : "tests"}`;
const quoted = (words) => words.map((word) => `“${word}”`).join(" or ");
const joined = (nodes, between) => nodes.flatMap((node, place) => (place ? [between, node] : [node]));
const styleOf = (standing) => standing.replace(" ", "-");
const present = (counts) => Object.entries(counts).filter(([, count]) => count);
const standingOf = (standing) => element("span", { class: `standing ${styleOf(standing)}` }, standing);
const kindOf = (run) => element("span", { class: run.kind === "hardware" ? "kind hardware" : "kind" }, run.kind);

function countWords(counts) {
  const words = present(counts).map(([standing, count]) => element("span", { class: `count ${styleOf(standing)}` }, `${number(count)} ${standing}`));
  return joined(words, ", ");
}

function bar(counts) {
  const parts = present(counts).map(([standing, count]) => element("i", { class: styleOf(standing), style: `flex-grow: ${count}` }));
  return element("span", { class: "bar" }, ...parts);
}

// The address holds the whole view, so that it can be linked to, and Back returns to the one before.
const currentView = () => new URLSearchParams(location.hash.slice(1));

// The current address with some changes. An empty `open` says that the visitor has closed every row.
function address(changes) {
  const view = currentView();
  for (const [name, values] of Object.entries({ test: [], at: [], ...changes })) {
    view.delete(name);
    for (const value of [values].flat()) if (value || name === "open") view.append(name, value);
  }
  return `#${view}`;
}

const linkTo = (changes, ...text) => element("a", { href: address({ open: [], more: [], ...changes }) }, ...text);
