// The address holds the whole view, so that it can be linked to, and Back returns to the one before.
const filters = document.getElementById("filters");
const phone = matchMedia("(max-width: 44rem)");
const currentView = () => new URLSearchParams(location.hash.slice(1));
let shown = { filters: null, test: null };
let isTyping = false;

// The current address with some changes. An empty `open` says that the visitor has closed every feature.
function address(changes) {
  const view = currentView();
  for (const [name, values] of Object.entries({ test: [], ...changes })) {
    view.delete(name);
    for (const value of [values].flat()) if (value || name === "open") view.append(name, value);
  }
  return `#${view}`;
}

function go(target, { replace = false, state = null } = {}) {
  if (target !== (location.hash || "#")) history[replace ? "replaceState" : "pushState"](state, "", target);
  show();
}

function focusRow(name) {
  [...matrix.querySelectorAll("[data-row]")].find((node) => node.dataset.row === name)?.focus();
}

// A phone has room for one column, and a cut-off one could be read as its neighbour.
function fitted(found, notes) {
  if (!phone.matches || found.columns.length < 2) return found;
  notes.push(`The table shows ${labelOf(found.columns[0])}. Choose another device above.`);
  return { ...found, columns: found.columns.slice(0, 1) };
}

function openFeatures(view, matches, index) {
  const isFew = matches.reduce((sum, { tests }) => sum + tests.length, 0) <= PAGE / 2;
  // Older links say `feature`.
  const named = [...view.getAll("open"), ...view.getAll("feature")];
  const open = named.length || !isFew ? named.filter(Boolean) : matches.map(({ feature }) => feature.key);
  matches.forEach(({ feature: { key }, tests }, place) => {
    const reach = tests.indexOf(index) + 1;
    if (reach && !open.includes(key)) open.push(key);
    if (reach) drawn.set(key, Math.max(drawn.get(key) ?? PAGE, Math.min(reach, 10 * PAGE)));
    if (open.includes(key)) drawn.set("", Math.max(drawn.get("") ?? PAGE, place + 1));
  });
  return open;
}

function show() {
  const view = currentView();
  for (const field of filters.elements) {
    if (field.value !== (view.get(field.name) ?? "")) field.value = view.get(field.name) ?? "";
  }
  const chosen = address({ open: [], feature: [] });
  if (chosen !== shown.filters) {
    shown = { ...shown, filters: chosen, found: search(view) };
    drawn.clear();
  }
  const { columns, matches, found } = shown.found;
  const [test, focused] = [view.get("test"), document.activeElement.dataset.row];
  const index = data.ids.indexOf(test);
  const notes = ["group", "why"].filter((name) => view.has(name)).map((name) => `Only: ${view.get(name)}`);
  if (test && index < 0) notes.push(`These results have no test ${test}.`);
  drawTable(fitted(shown.found, notes), openFeatures(view, matches, index));
  const answers = matches.length ? columns.map((column, place) => answerFor(column, found[place])) : ["No test matches."];
  document.getElementById("answer").replaceChildren(...notes.map((note) => element("p", {}, note)), ...answers);
  drawDetail(index, columns.some(({ cells }) => cells[index]) ? columns : data.columns);
  if (!detail.open) focusRow(shown.test ? `test ${shown.test}` : focused);
  shown.test = index < 0 ? null : test;
}

function onClick(event) {
  const link = event.target.closest("a[href^='#']") ?? event.target.closest("#matrix tbody td")?.parentNode.querySelector("a");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  if (link.id === "to-totals") return document.getElementById("totals").scrollIntoView();
  link.focus();
  go(link.getAttribute("href"), { state: "from the page" });
  if (!matrix.contains(link) && link.isConnected) filters.scrollIntoView();
}

function onKey(event) {
  if (detail.open || event.ctrlKey || event.metaKey || event.altKey) return;
  const box = filters.elements.q;
  if (event.key === "/" && event.target !== box) {
    event.preventDefault();
    box.select();
  }
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const stops = [box, ...matrix.querySelectorAll("[data-row]")];
  if (step && (stops.includes(event.target) || event.target === document.body)) {
    event.preventDefault();
    stops[Math.max(stops.indexOf(event.target), 0) + step]?.focus();
  }
}

function addOptions(name, pairs) {
  for (const [value, text] of new Map(pairs)) filters.elements[name].add(new Option(text, value));
}

addOptions("device", data.columns.map(({ name, title }) => [name, title]));
addOptions("torch", data.columns.map(({ torch }) => [torch, torch]));
addOptions("suite", features.map(({ suite }) => [suite, suite]));
addOptions("show", data.verdicts.filter((name) => name !== "unexpected failure").map((name) => [name, name]));
filters.onsubmit = (event) => event.preventDefault();
filters.oninput = ({ target }) => {
  // A search is one step of the history, however many keys it took.
  const replace = isTyping && target.name === "q";
  isTyping = target.name === "q";
  go(address({ [target.name]: target.value, open: [], feature: [], why: [], group: [] }), { replace });
};
filters.elements.q.onblur = () => (isTyping = false);
detail.addEventListener("click", ({ target }) => target === detail && detail.close());
detail.onclose = () => {
  if (detail.open || !shown.test) return;
  if (history.state === "from the page") history.back();
  else go(address({ open: [...matrix.querySelectorAll("[aria-expanded=true]")].map(({ dataset }) => dataset.row.slice(8)) }), { replace: true });
};
phone.onchange = show;
addEventListener("click", onClick);
addEventListener("keydown", onKey);
addEventListener("popstate", () => {
  isTyping = false;
  show();
});
show();
