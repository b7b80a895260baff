// The results, and how to read a cell of them. They may be a stranger's, so every text enters the page as a text node.
const data = JSON.parse(document.getElementById("data").textContent);

// Places in a cell. Those from MESSAGES on are indices into data.texts.
const [CPU, STOCK, PATCHED, VERDICT, GROUP, MESSAGES, FIXES, REASON, SYMPTOMS, WHY] = [0, 1, 2, 3, 4, 5, 8, 9, 10, 11];
const MODES = ["CPU", "stock", "patched"];
const PASS = data.statuses.indexOf("pass");
const isFailing = data.statuses.map((status) => data.failing.includes(status));

let next = 0;
const features = data.features.map((feature) => ({
  ...feature,
  key: `${feature.suite}/${feature.name}`,
  start: next,
  end: (next += feature.size),
}));

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const labelOf = (column) => `${column.title} (${column.kind})`;
const kindOf = (column) => element("span", { class: column.kind === "hardware" ? "kind hardware" : "kind" }, column.kind);
const number = (count) => count.toLocaleString("en");

function tone(passed, failed) {
  if (!failed) return passed ? "good" : "none";
  return passed > failed ? "mixed" : "bad";
}

const toneOf = (status) => tone(status === PASS, isFailing[status]);
