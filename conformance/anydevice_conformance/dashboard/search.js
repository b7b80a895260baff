// Which runs and tests a view asks for.
const SHOWS = {
  unexpected: (row) => row.some(({ verdict }) => data.unexpected.includes(verdict)),
  "known failure": (row) => row.some(({ known }) => known),
  differences: (row) => new Set(row.map(({ standing }) => standing).filter(Boolean)).size > 1,
};

// Where no run fits a wish, the runs nearest to it are kept, and the wish is `unmet`.
function runsAskedFor({ devices, wishes }) {
  const unmet = [];
  function narrowed(runs, about) {
    const own = wishes.filter((wish) => wish.about === about);
    const missed = own.filter(({ fits }) => !runs.some(fits));
    unmet.push(...missed.map(({ said }) => said));
    const fitting = runs.filter((run) => own.some(({ fits }) => fits(run)) || missed.some(({ isNear }) => isNear?.(run)));
    return fitting.length ? fitting : runs;
  }
  const runsOf = (device) => data.runs.filter((run) => run.devices.includes(device));
  const untested = devices.filter((device) => !runsOf(device).length);
  const ofDevices = devices.filter((device) => !untested.includes(device)).flatMap((device) => narrowed(runsOf(device), device));
  const others = new Set(wishes.map(({ about }) => about).filter((about) => !devices.includes(about)));
  const runs = [...others].reduce(narrowed, data.runs.filter((run) => !devices.length || ofDevices.includes(run)));
  return { runs, unmet, untested };
}

// For an error message, or a fix's name. These follow from a test's outcome, so they never make a verdict.
function testsThatSay(text, runs) {
  const holds = new Set(data.texts.filter((said) => said.length >= text.length && said.toLowerCase().includes(text)));
  const says = cells.map((cell) => [cell.stockSaid, cell.patchedSaid, cell.fixes, cell.known].some((said) => holds.has(said)));
  return holds.size ? allTests.filter((test) => runs.some((run) => says[run.cells[test]])) : [];
}

function testsAskedFor(question, runs) {
  const sets = question.terms.map(({ tests }) => new Set(tests));
  const tests = question.unknown.length ? [] : allTests.filter((test) => sets.every((set) => set.has(test)));
  // One word may be in any traceback.
  const isQuotation = /\w\W+\w|_|[a-z](Error|Exception)/.test(question.typed);
  const quoting = !tests.length && isQuotation ? testsThatSay(question.typed.toLowerCase(), runs) : [];
  return quoting.length ? { tests: quoting, isQuoted: true } : { tests, isQuoted: false };
}

// `room` is how many runs fit side by side. The rows are those of the runs shown, and of no other.
function search(view, room) {
  const question = read(view.get("q") ?? "");
  const asked = runsAskedFor(question);
  const ids = [view.get("device"), view.get("compare")].filter(Boolean);
  const chosen = [...new Set(ids.flatMap((id) => data.runs.filter((run) => run.id === id || run.name === id)))];
  const isGone = ids.some((id) => !chosen.some((run) => run.id === id || run.name === id));
  const isAtOdds = chosen.length > 0 && !chosen.some((run) => asked.runs.includes(run));
  const candidates = isGone || isAtOdds ? [] : chosen.length ? chosen : asked.runs;
  const { tests: matching, isQuoted } = testsAskedFor(question, candidates);

  const has = (run) => matching.some((test) => cellOf(run, test).standing);
  const ordered = candidates.length > room && !chosen.length ? [...candidates.filter(has), ...candidates.filter((run) => !has(run))] : candidates;
  const runs = ordered.slice(0, Math.max(room, ids.length));
  const [show, group, why] = ["show", "group", "why"].map((name) => view.get(name));
  const isShown = Object.hasOwn(SHOWS, show) ? SHOWS[show] : (row) => !show || row.some(({ standing }) => standing === show);
  const fits = (cell) => cell.standing && (!group || cell.group === group) && (!why || cell.why === why);
  const inRuns = matching.filter((test) => runs.some((run) => fits(cellOf(run, test))));
  const tests = inRuns.filter((test) => isShown(runs.map((run) => cellOf(run, test))));

  const isByName = question.terms.some(({ kind }) => kind === "word" || kind === "name");
  const isLoose = asked.unmet.length + asked.untested.length + question.checkpoint.length > 0;
  const isProof = question.terms.every((term) => term.isProof !== false);
  const isVerdict = isProof && !(isByName || isLoose || isQuoted || show || why);
  const others = ordered.slice(runs.length);
  return { question, ...asked, chosen, isGone, isAtOdds, runs, others, matching, inRuns, tests, isQuoted, isByName, isProof, isVerdict };
}
