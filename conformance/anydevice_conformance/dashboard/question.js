// Reads what a visitor typed: which runs it is about, which tests, and which words mean nothing here.
const spellings = new Map(data.spellings.map(([spelling, term]) => [spelling, data.terms[term]]));
const LONGEST_PHRASE = 5;
// Each has a model and perhaps a variant, so that "M4" finds an M4 Max, and "M4 Max" no plain M4.
const CHIPS = [
  ["Apple", /\b(m[1-9])(?: ?(pro|max|ultra))?\b/g],
  ["AMD", /\bmi[ -]?(\d{2,3})([ax])?\b/g],
  ["AMD", /\b(gfx\d{2,4}[a-z]?|[678][689]0m)\b/g],
  ["AMD", /\b(?:rx ?|[rw])?(5[5-7]00|[6-9][1-9][05]0|[89]0[5-7]0) ?(xtx|xt|gre|s)?\b/g],
  ["Cambricon", /\bmlu[ -]?(\d{3})(?:-([a-z]\d+))?\b/g],
  ["NVIDIA", /\b(?:[rg]tx ?)?([1-5]0[5-9]0|[abhv][12]00|t4|l40?s?)(?: ?(ti|super))?\b/g],
];
const RELEASE = /\b(transformers|accelerate|torch|pytorch|peft|trl|diffusers|python|macos|rocm)[ =]*v?(\d+(?:\.\d+)*)(?:\.x)?\b/g;
const KIND = /\b(?:(?:real )?hardware|real|(simulat(?:ed|or|ion))(?! assum))\b/g;
const SYSTEM = /\b(windows|linux)\b/g;
const TEST_NAME = /\S*(?:test_|::|\.py\b)[^\s[]*(?:\[.*\])?/g;
// As in Llama-3.1-8B-Instruct. The tests build a small model of the architecture, whatever the checkpoint.
const CHECKPOINT = /^([a-z]?\d+[a-z]?\d*[a-z]?|instruct|chat|base|large|small|medium|mini|tiny|turbo|xl|(un)?cased|coder|dev|meta|google|openai|microsoft|facebook|mistralai|ai)$/;

// A wish narrows the runs. Of several wishes about one thing, any will do.
function chipWish(device, pattern, said, [model, variant]) {
  const chipsOf = (run) => [...`${run.title} ${run.name}`.toLowerCase().matchAll(pattern)].filter((chip) => chip[1] === model);
  const fits = (run) => chipsOf(run).some((chip) => !variant || chip[2] === variant);
  return { about: device, said: said.toUpperCase(), fits, isNear: (run) => chipsOf(run).length > 0 };
}

function releaseWish(said, name, version) {
  const has = (run) => ({ macos: run.system.split("macOS ")[1], rocm: run.releases.torch?.split("+rocm")[1] })[name] ?? run.releases[name];
  return { about: name, said, fits: (run) => `${has(run)}.`.replace("+", ".").startsWith(`${version}.`) };
}

function isOneSlip(typed, word) {
  if (Math.abs(typed.length - word.length) > 1) return false;
  const at = [...typed, ""].findIndex((letter, place) => letter !== word[place]);
  const [left, right] = [typed.slice(at), word.slice(at)];
  const swapped = left.slice(1, 2) + left.slice(0, 1) + left.slice(2);
  return left.slice(1) === right.slice(1) || left.slice(1) === right || left === right.slice(1) || swapped === right;
}

const isOurs = (term) => term.kind === "topic" || term.kind === "device";

function nearest(typed) {
  if (typed.length < 3) return undefined;
  const near = [...spellings].filter(([spelling, { kind }]) => kind !== "filler" && (isOneSlip(typed, spelling) || spelling.startsWith(typed)));
  const rank = ([spelling, term]) => (isOurs(term) ? 0 : term.kind === "model" ? 100 : 200) + Math.abs(spelling.length - typed.length);
  return near.sort((one, other) => rank(one) - rank(other))[0]?.[0];
}

// The longest phrases first. A slip is put right only in a task or a device: one letter turns LLaVA into Llama.
function phrases(words) {
  if (!words.length) return [];
  for (let size = Math.min(LONGEST_PHRASE, words.length); size; size--) {
    const spelling = words.slice(0, size).join("");
    if (spellings.has(spelling)) return [{ typed: words.slice(0, size).join(" "), spelling, term: spellings.get(spelling) }, ...phrases(words.slice(size))];
  }
  const [typed, ...rest] = words;
  const [, model, version] = typed.match(/^(.+?)(\d+)$/) ?? [];
  if (spellings.get(model)?.kind === "model") return phrases([model]).concat({ typed: version, spelling: version }, phrases(rest));
  const near = nearest(typed);
  const isSlip = near && /^[a-z]{5,}$/.test(typed) && isOurs(spellings.get(near)) && isOneSlip(typed, near);
  return [isSlip ? { typed, spelling: near, term: spellings.get(near), isSlip } : { typed, spelling: typed, near }, ...phrases(rest)];
}

function read(typed) {
  const [devices, wishes, names] = [new Set(), [], []];
  let text = typed.slice(0, 500).normalize("NFKC").toLowerCase();
  const take = (pattern, keep) => (text = text.replace(pattern, (...found) => ` ${keep(...found.slice(0, -2)) ?? ""} `));
  take(TEST_NAME, (name) => void names.push(name.replace(/^['"`]+|['"`?,]+$/g, "")));
  take(/\b(\d+)[ -]?bits?\b/g, (_, bits) => `${bits}bit`);
  take(RELEASE, (said, name, version) => {
    wishes.push(releaseWish(said, name.replace("pytorch", "torch"), version));
    return name === "macos" || name === "rocm" ? name : "";
  });
  take(KIND, (said, isSimulated) => void wishes.push({ about: "kind", said, fits: (run) => run.kind === (isSimulated ? "simulated" : "hardware") }));
  take(SYSTEM, (said) => void wishes.push({ about: "system", said, fits: (run) => run.system.toLowerCase().includes(said) }));
  for (const [device, pattern] of CHIPS) {
    take(pattern, (said, ...parts) => {
      devices.add(device);
      wishes.push(chipWish(device, pattern, said.trim(), parts));
    });
  }
  take(/\b\d+ ?gi?b\b/g, () => "");

  const found = phrases(text.match(/[\p{L}\p{N}]+/gu) ?? []);
  for (const { term } of found) if (term?.kind === "device") devices.add(term.title);
  const isImplied = ({ spelling, term }) => found.some((other) => other.term !== term && other.term?.implied?.includes(spelling));
  const subject = found.filter((phrase) => !["filler", "device"].includes(phrase.term?.kind));
  const hasModel = found.some(({ term }) => term?.kind === "model");
  const checkpoint = subject.filter(({ spelling, term }) => hasModel && (!term || term.kind === "word") && CHECKPOINT.test(spelling));
  const telling = subject.filter((phrase) => !isImplied(phrase) && !checkpoint.includes(phrase));
  const named = names.map((name) => ({ kind: "name", title: name, tests: allTests.filter((test) => data.ids[test].toLowerCase().includes(name)) }));
  return {
    typed: typed.trim(),
    devices: [...devices],
    wishes,
    subject: [...names, ...subject.map((phrase) => phrase.typed)].join(" "),
    terms: [...named, ...new Set(telling.flatMap(({ term }) => term ?? []))],
    // What to type for a term alone.
    wordsOf: (term) => telling.find((phrase) => phrase.term === term)?.typed ?? term.title,
    place: [...found.filter(({ term }) => term?.kind === "device").map((phrase) => phrase.typed), ...wishes.map(({ said }) => said)].join(" "),
    unknown: telling.filter(({ term }) => !term),
    slips: found.filter(({ isSlip }) => isSlip),
    checkpoint: checkpoint.map((phrase) => phrase.typed),
  };
}
