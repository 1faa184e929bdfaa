// The job's counts, and small helpers. Users' text only ever becomes a text node or a property, never markup.

const job = JSON.parse(document.getElementById("tables").textContent);
const flag = document.body.dataset.flag;
const classes = new Map(job.classes.map((entry) => [entry.index, entry]));
const mistakes = new Map(job.mistakes.map(([label, predicted, count]) => [`${label},${predicted}`, count]));

const number = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (counts) => counts.reduce((total, count) => total + count, 0);
const rightOf = (entry) => entry.predicted - entry.flagged;
const percentOfBand = (band) => `${(100 * band) / job.bands[0].length}%`;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function addClassOptions(select, entries) {
  const byName = new Intl.Collator("en", { numeric: true });
  const sorted = [...entries].sort((a, b) => byName.compare(a.name, b.name));
  select.append(...sorted.map((entry) => new Option(entry.name, entry.index)));
}

// The images in a cell of the confusion matrix, or undefined if that is among what the page leaves out.
function cellCount(label, predicted) {
  if (label === predicted) return rightOf(classes.get(label));
  return mistakes.get(`${label},${predicted}`) ?? (job.mistakesLeftOut ? undefined : 0);
}

function pictured(here, inJob) {
  if (inJob === undefined) return `${counted(here, "picture")} of those in this page.`;
  if (here === inJob) return `${counted(inJob, "image")}.`;
  return `${counted(inJob, "image")} in the job, of which this page holds ${here ? number(here) : "none"}.`;
}
