// An audit's findings, what the user has decided about their images, and the corrections that follow.

const audit = JSON.parse(document.getElementById("audit").textContent);
const classes = audit.classes.map(([name, cell], index) => ({ index, name, cell }));
// `row` is the image's line of corrections, up to its label. A file that is listed twice may have two `labels`.
const images = audit.images.map(([path, row, url]) => ({ path, row, url, labels: new Set() }));
const findings = audit.findings.map(([kind, score, suggested, ...sides], index) => {
  for (const [image, label] of sides) images[image].labels.add(label);
  return { index, kind, score, suggested, sides: sides.map(([image, label]) => ({ image, label })) };
});

const STORE = `resrun audit ${audit.key}`;
const KEEP = "keep";
const DROP = "drop";

// Each step is [finding, image, decision], and a decision is KEEP, DROP or a class. An image's last step holds.
let steps = [];
let decisions = new Map();

function setSteps(all) {
  steps = all;
  decisions = new Map(steps.map(([, image, decision]) => [image, decision]));
}

// A browser may forbid storage, or have none left.
function usingStorage(use) {
  try {
    use(localStorage);
  } catch {
    document.getElementById("unstored").hidden = false;
  }
}

const loadSteps = () => usingStorage((storage) => setSteps(JSON.parse(storage.getItem(STORE)) ?? []));

function storeSteps(all) {
  setSteps(all);
  usingStorage((storage) => storage.setItem(STORE, JSON.stringify(all)));
}

// With `amend`, this takes the place of the last step.
function decide(finding, image, decision, amend) {
  const { labels } = images[image];
  const plain = labels.size === 1 && labels.has(decision) ? KEEP : decision;
  if (plain === decisions.get(image)) return false;
  storeSteps([...(amend ? steps.slice(0, -1) : steps), [finding.index, image, plain]]);
  return true;
}

// Returns the finding on which the step was taken.
function undoStep() {
  const [finding] = steps.at(-1);
  storeSteps(steps.slice(0, -1));
  return findings[finding];
}

// Dropping one image of a pair settles that finding for both.
const isDecided = ({ sides: [own, other] }) => decisions.has(own.image) || decisions.get(other?.image) === DROP;

function correctionRows() {
  const changed = new Map([...decisions].filter(([, decision]) => decision !== KEEP));
  const earlier = audit.earlier.filter(([image]) => !changed.has(image)).map(([, row]) => row);
  const cell = (decision) => (decision === DROP ? "" : classes[decision].cell);
  return [...earlier, ...[...changed].map(([image, decision]) => images[image].row + cell(decision))];
}

function saveCorrections() {
  const file = new Blob([["path,label", ...correctionRows(), ""].join("\n")], { type: "text/csv;charset=utf-8" });
  element("a", { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
}

loadSteps();
