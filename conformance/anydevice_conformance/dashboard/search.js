// Which columns and tests a view asks for. A test is judged in each column by that column's own results.
const lowerIds = data.ids.map((id) => id.toLowerCase());
const lowerTexts = data.texts.map((text) => text.toLowerCase());
const FILLERS = new Set("a an and does for in my of on the will with work works".split(" "));
// So that "resuming training" finds "resume" and "Trainer".
const stem = (word) => word.replace(/^([a-z]{4,}?)(ing|ers?|ed|es|e|s)$/, "$1");

function wordTest(word) {
  const inTexts = lowerTexts.map((text) => text.includes(word));
  const inVerdicts = data.verdicts.map((verdict) => verdict.includes(word));
  const anyText = inTexts.includes(true);
  return (index, feature, cell) =>
    lowerIds[index].includes(word) ||
    feature.includes(word) ||
    inVerdicts[cell[VERDICT]] ||
    (anyText && cell.some((text, place) => place >= MESSAGES && inTexts[text]));
}

function cellTest(view) {
  const [show, group, why] = ["show", "group", "why"].map((name) => view.get(name));
  const shown = data.verdicts.map((name) => name === show || (show === "unexpected" && data.unexpected.includes(name)));
  const hasReason = (cell) => ["stock", "patched"].some((mode, at) => why === `${mode} ${data.texts[cell[WHY + at]]}`);
  return (cell) =>
    (!show || (show === "failing" ? isFailing[cell[PATCHED]] : shown[cell[VERDICT]])) &&
    (!group || data.groups[cell[GROUP]] === group) &&
    (!why || hasReason(cell));
}

// A word that names a device chooses it, and is not looked for in any device's messages.
function chooseColumns(view, words) {
  const names = (word) => data.columns.some((column) => column.words.includes(word));
  const named = words.filter(names);
  const columns = data.columns.filter(
    (column) =>
      [column.name, null].includes(view.get("device")) &&
      [column.torch, null].includes(view.get("torch")) &&
      (!named.length || named.some((word) => column.words.includes(word))),
  );
  return [columns, words.filter((word) => !names(word))];
}

function search(view) {
  const typed = (view.get("q") ?? "").toLowerCase().split(/\s+/);
  const [columns, words] = chooseColumns(view, typed.filter((word) => word && !FILLERS.has(word)));
  const [wordTests, isShown] = [words.map(stem).map(wordTest), cellTest(view)];
  const found = columns.map(() => []);
  const matches = [];
  for (const feature of features.filter(({ suite }) => [suite, null].includes(view.get("suite")))) {
    const [name, tests] = [feature.name.toLowerCase(), []];
    for (let index = feature.start; index < feature.end; index++) {
      columns.forEach(({ cells }, place) => {
        const cell = cells[index];
        if (!cell || !isShown(cell) || !wordTests.every((test) => test(index, name, cell))) return;
        found[place].push(index);
        if (tests.at(-1) !== index) tests.push(index);
      });
    }
    if (tests.length) matches.push({ feature, tests });
  }
  return { columns, matches, found };
}

// For each mode: how many of these tests pass and fail in the column, and how many it has.
function tally({ cells }, tests) {
  return [CPU, STOCK, PATCHED].map((mode) => {
    let [passed, failed, all] = [0, 0, 0];
    for (const index of tests) {
      if (!cells[index]) continue;
      all++;
      if (cells[index][mode] === PASS) passed++;
      else if (isFailing[cells[index][mode]]) failed++;
    }
    return { passed, failed, all };
  });
}
