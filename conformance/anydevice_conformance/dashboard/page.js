// Draws the view that the address names, and turns clicks and keys into addresses.
const filters = document.getElementById("filters");
const box = filters.elements.q;
const [NAME_WIDTH, RUN_WIDTH, MOST_RUNS, PHONE_WIDTH] = [300, 150, 6, 704];
const room = () => (innerWidth <= PHONE_WIDTH ? 1 : Math.min(MOST_RUNS, Math.floor((innerWidth - NAME_WIDTH) / RUN_WIDTH)));
let shown = {};
// What the search box held after the last key, while the visitor goes on typing.
let typing = null;

function show() {
  const view = currentView();
  for (const field of filters.elements) {
    if (field.value !== (view.get(field.name) ?? "")) field.value = view.get(field.name) ?? "";
  }
  const found = search(view, room());
  shown = { room: room(), test: data.ids.indexOf(view.get("test")) };
  filters.elements.compare.disabled = !view.has("device") && !view.has("compare");
  drawAnswer(found, view);
  drawTable(found, view);
  drawDetail(shown.test, found.runs);
}

// Links are drawn anew for each view, so the one that had the focus is known by its row or its address.
const keyOf = (link) => link.dataset.row ?? link.getAttribute("href");
const linkWith = (key) => [...document.querySelectorAll("a")].find((link) => keyOf(link) === key);

function go(target, { replace = false } = {}) {
  if (target !== (location.hash || "#")) history[replace ? "replaceState" : "pushState"]({ isOurs: true }, "", target);
  show();
}

function focusOn(node) {
  node.focus({ preventScroll: true });
  (node === answer ? filters : node).scrollIntoView();
}

function follow(link) {
  const [key, place] = [keyOf(link), link.closest("#matrix tr")?.sectionRowIndex];
  typing = null;
  history.replaceState({ ...history.state, focus: key }, "");
  go(link.id === "to-totals" ? address({ at: "totals" }) : link.getAttribute("href"));
  if (detail.open) return;
  if (currentView().has("at")) focusOn(document.getElementById("totals"));
  else if (link.dataset.row) (linkWith(key) ?? matrix.tBodies[0].rows[place].querySelector("a")).focus();
  else focusOn(answer);
}

function onClick(event) {
  const link = event.target.closest("a[href^='#']") ?? event.target.closest("#matrix tbody td")?.parentNode.querySelector("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  follow(link);
}

function onKey(event) {
  if (detail.open || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/" && event.target !== box) {
    event.preventDefault();
    box.select();
  }
  if (event.key === "Enter") typing = null;
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const stops = [box, ...matrix.querySelectorAll("[data-row]")];
  if (step && [...stops, answer].includes(event.target)) {
    event.preventDefault();
    stops[Math.max(stops.indexOf(event.target), 0) + step]?.focus();
  }
}

function onInput({ target }) {
  // A search is one step of the history, however many keys it took.
  const replace = target === box && typing !== null && Math.abs(box.value.length - typing.length) === 1;
  typing = target === box ? box.value : null;
  const compare = target.name === "device" && !target.value ? { compare: [] } : {};
  go(address({ [target.name]: target.value, open: [], more: [], ...compare }), { replace });
}

function onClose() {
  if (detail.open || shown.test < 0) return;
  if (history.state?.isOurs) history.back();
  else go(address({}), { replace: true });
}

function onReturn() {
  typing = null;
  show();
  if (!detail.open && history.state?.focus) linkWith(history.state.focus)?.focus({ preventScroll: true });
}

filters.onsubmit = (event) => event.preventDefault();
filters.oninput = onInput;
box.onblur = () => (typing = null);
detail.addEventListener("click", ({ target }) => target === detail && detail.close());
detail.onclose = onClose;
addEventListener("click", onClick);
addEventListener("keydown", onKey);
addEventListener("popstate", onReturn);
addEventListener("resize", () => room() !== shown.room && show());
show();
if (currentView().has("at")) focusOn(document.getElementById("totals"));
