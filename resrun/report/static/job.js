// The job's counts.

const job = JSON.parse(document.getElementById("tables").textContent);
const flag = document.body.dataset.flag;
const classes = new Map(job.classes.map((entry) => [entry.index, entry]));
const mistakes = new Map(job.mistakes.map(([label, predicted, count]) => [`${label},${predicted}`, count]));

const percentOfBand = (band) => `${(100 * band) / job.bands[0].length}%`;
// The class that the address names, or undefined for one that this page lacks.
const classIn = (text) => classes.get(Number(text))?.index;

// `wanted` is an outcome, "flagged" for every mistake or unsure image, or undefined for any.
const isOutcome = (wanted, outcome) => [undefined, outcome, outcome !== "plain" && "flagged"].includes(wanted);
const total = (byOutcome, wanted) => sum(byOutcome.filter((_, row) => isOutcome(wanted, job.outcomes[row])));

// The images in a cell of the confusion matrix, or undefined if that is among what the page leaves out.
function cellCount(label, predicted) {
  if (label === predicted) return classes.get(label).right;
  return mistakes.get(`${label},${predicted}`) ?? (job.mistakesLeftOut ? undefined : 0);
}

function pictured(here, inJob) {
  if (inJob === undefined) return `${counted(here, "picture")} of those in this page.`;
  if (here === inJob) return `${counted(inJob, "image")}.`;
  return `${counted(inJob, "image")} in the job, of which this page holds ${here ? number(here) : "none"}.`;
}
