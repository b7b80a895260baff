// The answer in words: what the question was taken to mean, what limits the answer, and a count for each run.
const answer = document.getElementById("answer");
const MOST_NAMED = 3;
const note = (...words) => element("p", { class: "note" }, ...words);
const titlesOf = ({ terms, wordsOf }) => terms.map((term) => ({ topic: term.title, model: `the model ${term.title}` })[term.kind] ?? `“${wordsOf(term)}”`);

function heading({ question, isQuoted, tests }) {
  const isAsTyped = question.typed && (isQuoted || !tests.length);
  return element("h2", {}, isAsTyped ? `“${question.typed}”` : titlesOf(question).join(" + ") || "All tests");
}

function filterChips(view) {
  const words = { group: `Only tests that ${view.get("group")}`, why: `Only: ${view.get("why")}` };
  const chip = (name) => element("p", { class: "only" }, `${words[name]} `, linkTo({ [name]: [] }, "Remove"));
  return Object.keys(words).filter((name) => view.has(name)).map(chip);
}

function notesOnRuns({ question, runs, chosen, isGone, isAtOdds, untested, unmet }) {
  const notes = [];
  const anyRun = linkTo({ device: [], compare: [] }, "Choose none");
  if (isGone) return [note("This link names a run that is not on this page. ", anyRun)];
  if (untested.length) {
    const share = element("code", {}, "hf-anydevice conformance share");
    notes.push(note(`There is no result for ${untested.join(" or ")}, so nothing is known. If you have one, `, share, " makes a result to send us."));
  } else if (isAtOdds) {
    const keep = linkTo({ q: question.subject }, `Ask about ${chosen[0].title}`);
    notes.push(note(`The search is about ${question.place}, but the chosen device is ${chosen[0].label}. `, keep, " · ", anyRun));
  }
  if (unmet.length && runs.length) notes.push(note(`There is no result for ${quoted(unmet)}. The nearest runs are shown, and yours may differ.`));
  return notes;
}

function whyNoTests({ question, matching, inRuns, runs }, view) {
  const { terms, unknown, typed, place, wordsOf } = question;
  const asking = (words) => linkTo({ q: words }, words);
  if (!allTests.length) return ["These results hold no test."];
  if (inRuns.length) return [`Show is set to “${view.get("show")}”, which fits none of the ${testCount(inRuns.length)}. `, linkTo({ show: [] }, "Show all")];
  if (view.has("group") || view.has("why")) return ["No test fits both the search and the filter above."];
  if (matching.length) {
    const elsewhere = linkTo({ q: question.subject, device: [], compare: [] }, "See the runs that did");
    return [`Not known: ${runs.length > 1 ? "these runs" : runs[0].label} included no test of this. `, elsewhere];
  }
  if (unknown.length) {
    const mended = unknown.reduce((text, word) => text.replace(word.typed, word.near), typed.toLowerCase());
    const known = `${terms.map(wordsOf).join(" ")} ${place}`.trim();
    return [
      `No test mentions ${quoted(unknown.map((word) => word.typed))}, so this page cannot tell.`,
      ...(unknown.every(({ near }) => near) ? [" Did you mean ", asking(mended), "?"] : []),
      ...(terms.length ? [" You can ask about ", asking(known), " alone."] : []),
    ];
  }
  const alone = terms.filter(({ tests }) => tests.length).map((term) => asking(`${wordsOf(term)} ${place}`.trim()));
  const together = `No test covers ${titlesOf(question).join(" and ")}${terms.length > 1 ? " together" : ""}, so this page cannot tell.`;
  return [together, ...(alone.length ? [" There are tests of ", ...joined(alone, " and of "), "."] : [])];
}

function notesOnTests(found, view) {
  const { question, tests, isQuoted, isByName, isProof } = found;
  if (isQuoted && tests.length) return [note("These tests have that text in a message or a fix's name. This is a list, not a verdict.")];
  const notes = question.slips.map(({ typed, term }) => note(`“${typed}” is read as ${term.title}.`));
  if (!tests.length) return [...notes, note(...whyNoTests(found, view))];
  if (question.checkpoint.length) notes.push(note(`The tests use a small model of this architecture. None is of “${question.checkpoint.join(" ")}” in particular.`));
  if (isByName) notes.push(note("These tests only have your words in their names. This is a list, not a verdict."));
  else if (!isProof) notes.push(note("Some of these tests also pass where the device refuses the work. This is a list, not a verdict."));
  return notes;
}

function seenOnHardware(run, counts) {
  const ran = counts.passed + counts.mended + counts.failed;
  if (run.kind !== "hardware" || !ran) return "Not seen on real hardware.";
  return ran === sizeOf(counts) ? "Seen on real hardware." : `Only ${number(ran)} of them ran on real hardware.`;
}

function toneOf(run, counts) {
  if (counts.failed) return "bad";
  return counts["not run"] || !run.isFinished || !(counts.passed + counts.mended) ? "unknown" : "good";
}

function sentence(run, { tests, isVerdict }) {
  const counts = tally(run, tests);
  const name = linkTo({ device: run.id, compare: [] }, run.title);
  const size = sizeOf(counts);
  const words = size ? [`${testCount(size)}: `, ...countWords(counts), ". "] : ["Not known: it included none of these tests. "];
  const remarks = [seenOnHardware(run, counts)];
  if (size && size < tests.length) remarks.push(`It did not include the other ${number(tests.length - size)} below.`);
  const untried = tests.map((test) => cellOf(run, test)).filter(({ standing, stock }) => standing === "passed" && stock === "not run");
  if (untried.length) remarks.push(`${number(untried.length)} that passed did not run without hf-anydevice.`);
  if (!run.isFinished) remarks.push("It was stopped early.");
  return element(
    "p",
    { class: `sentence ${isVerdict ? toneOf(run, counts) : ""}` },
    element("span", {}, name, " ", kindOf(run), " ", element("small", {}, run.summary)),
    " ",
    element("span", {}, ...words, element("small", {}, remarks.join(" "))),
  );
}

// A failure in a run that has no room on the page must not pass unseen.
function otherRuns({ others, matching }) {
  const runs = others.map((run) => ({ run, failed: tally(run, matching).failed })).sort((one, other) => other.failed - one.failed);
  const item = ({ run, failed }) =>
    element("li", {}, linkTo({ device: run.id, compare: [] }, run.label), failed ? element("span", { class: "count failed" }, ` ${number(failed)} failed`) : "");
  const failing = runs.filter(({ failed }) => failed).length;
  const title = `${others.length} more ${others.length === 1 ? "run" : "runs"}${failing ? `, ${failing} with failures` : ""}`;
  const attributes = others.length > MOST_NAMED ? {} : { open: "" };
  return element("details", attributes, element("summary", { class: failing ? "alarm" : "" }, title), element("ul", {}, ...runs.map(item)));
}

function drawAnswer(found, view) {
  const { runs, tests, others } = found;
  const test = view.get("test");
  answer.replaceChildren(
    heading(found),
    ...filterChips(view),
    ...(test && !data.ids.includes(test) ? [note(`These results have no test ${test}.`)] : []),
    ...notesOnRuns(found),
    ...(runs.length ? notesOnTests(found, view) : []),
    ...(tests.length ? runs.map((run) => sentence(run, found)) : []),
    ...(others.length && found.matching.length ? [otherRuns(found)] : []),
  );
}
