// One test's results, in a dialog.
const detail = document.getElementById("detail");
const MODES = { cpu: "CPU", stock: "stock", patched: "patched" };

function explanation(cell) {
  const lines = [];
  if (cell.standing === "excused" || cell.standing === "not run") lines.push([cell.why]);
  if (data.unexpected.includes(cell.verdict)) lines.push([element("b", { class: "alarm" }, cell.verdict), cell.doubt ? `. ${cell.doubt}` : ""]);
  if (cell.standing === "mended" && cell.fixes) lines.push(["Mended by ", element("code", {}, cell.fixes), cell.symptoms ? `. Without it: ${cell.symptoms}` : ""]);
  if (cell.known) lines.push([cell.known === cell.why ? "Listed as a known failure." : `Listed as a known failure: ${cell.known}`]);
  return lines.map((words) => element("p", {}, ...words));
}

function outcomes(cell, run, id) {
  const modes = Object.keys(MODES);
  const style = (status) => (status === "pass" ? "passed" : data.failing.includes(status) ? "failed" : "excused");
  const chips = modes.map((mode) => element("span", { class: `standing ${style(cell[mode])}` }, `${MODES[mode]}: ${cell[mode]}`));
  const messages = [...new Set(modes.map((mode) => cell[`${mode}Said`]))].filter(Boolean).flatMap((message) => {
    const saidBy = modes.filter((mode) => cell[`${mode}Said`] === message).map((mode) => MODES[mode]);
    return [element("small", {}, `Message, ${saidBy.join(" and ")}`), element("pre", {}, message)];
  });
  const command = `${run.command} --test '${id.replaceAll("'", "'\\''")}'`;
  return [element("p", {}, ...joined(chips, " ")), ...messages, element("small", {}, "To repeat it"), element("pre", { class: "command" }, command)];
}

function runDetail(run, test) {
  const cell = cellOf(run, test);
  if (!cell.standing) return element("section", {}, element("h3", {}, run.label), element("p", {}, "This run did not include the test."));
  return element(
    "section",
    {},
    element("h3", {}, `${run.label}: `, standingOf(cell.standing)),
    element("p", { class: "quiet" }, `${run.summary}. ${seenOnHardware(run, tally(run, [test]))}`),
    ...explanation(cell),
    ...outcomes(cell, run, data.ids[test]),
  );
}

function drawDetail(test, runs) {
  if (test < 0) return detail.close();
  const hasIt = (run) => cellOf(run, test).standing;
  const shown = runs.some(hasIt) ? runs : [...runs, ...data.runs.filter(hasIt)];
  document.getElementById("detail-title").textContent = data.ids[test];
  document.getElementById("detail-body").replaceChildren(...shown.map((run) => runDetail(run, test)));
  if (detail.open) return;
  detail.showModal();
  detail.scrollTop = 0;
}
