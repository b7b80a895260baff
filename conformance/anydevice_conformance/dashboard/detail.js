// One test's results, in a dialog.
const detail = document.getElementById("detail");

function columnDetail(column, index) {
  const cell = column.cells[index];
  const text = (place) => data.texts[cell[place]];
  const quoted = `'${data.ids[index].replaceAll("'", "'\\''")}'`;
  const chips = MODES.map((mode, place) => element("span", { class: `chip ${toneOf(cell[place])}` }, `${mode}: ${data.statuses[cell[place]]}`));
  const messages = [...new Set(cell.slice(MESSAGES, FIXES))].filter(Boolean).flatMap((message) => {
    const modes = MODES.filter((_, place) => cell[MESSAGES + place] === message);
    return [element("small", {}, `Message, ${modes.join(" and ")}`), element("pre", { tabindex: 0 }, data.texts[message])];
  });
  return element(
    "section",
    {},
    element("h3", {}, `${labelOf(column)}: ${data.verdicts[cell[VERDICT]]}`),
    element("p", { class: "quiet" }, column.line),
    element("p", {}, ...chips),
    cell[FIXES] ? element("p", {}, "Mended by ", element("code", {}, text(FIXES)), cell[SYMPTOMS] ? `. Without it: ${text(SYMPTOMS)}` : "") : "",
    cell[REASON] ? element("p", {}, `Listed as a known failure: ${text(REASON)}`) : "",
    ...messages,
    element("small", {}, "To repeat it"),
    element("pre", { class: "command" }, `${column.command} --test ${quoted}`),
  );
}

function drawDetail(index, columns) {
  if (index < 0) return detail.close();
  const body = document.getElementById("detail-body");
  document.getElementById("detail-title").textContent = data.ids[index];
  body.replaceChildren(...columns.filter(({ cells }) => cells[index]).map((column) => columnDetail(column, index)));
  if (!detail.open) detail.showModal();
  body.scrollTop = 0;
}
