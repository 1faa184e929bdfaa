// Filtering the pictures.

const gallery = document.getElementById("pictures");
const filters = gallery.querySelector("form");
const FIRST_CARDS = 60;

// `label`, `predicted` and `flagged` are undefined for any. Confidence is in bands, from `least` up to before `most`.
function matching({ label, predicted, flagged, least = 0, most = Infinity }) {
  const is = (wanted, value) => wanted === undefined || wanted === Number(value);
  return cards.filter(({ dataset: card }) => {
    const inRange = least <= Number(card.band) && Number(card.band) < most;
    return inRange && is(label, card.label) && is(predicted, card.predicted) && is(flagged, card.flagged);
  });
}

// How many of the whole job's images match, or undefined if the page has no such count.
function countInJob({ label, predicted, flagged, least, most }) {
  const pick = (counts) => (flagged === undefined ? sum(counts) : counts[flagged]);
  if (label === undefined && predicted === undefined) return pick(job.bands.map((row) => sum(row.slice(least, most))));
  if (job.multiLabel || least > 0 || most < job.bands[0].length) return undefined;
  const entry = classes.get(label ?? predicted);
  if (predicted === undefined) return pick([rightOf(entry), entry.labelled - rightOf(entry)]);
  if (label === undefined) return pick([rightOf(entry), entry.flagged]);
  return flagged === Number(label === predicted) ? 0 : cellCount(label, predicted);
}

function applyFilters() {
  const fields = filters.elements;
  const value = (name) => (fields[name].value === "" ? undefined : Number(fields[name].value));
  const wanted = Object.fromEntries(["label", "predicted", "flagged", "least", "most"].map((n) => [n, value(n)]));
  const chosen = matching(wanted).sort((a, b) => value("order") * (a.dataset.confidence - b.dataset.confidence));
  const complete = cards.length === sum(job.bands.flat());
  fields.leastText.value = percentOfBand(wanted.least);
  fields.mostText.value = percentOfBand(wanted.most);
  gallery.querySelector("#matching").textContent = pictured(chosen.length, complete ? chosen.length : countInJob(wanted));
  showCards(gallery, chosen, FIRST_CARDS);
}

function setFilters(values) {
  filters.reset();
  for (const [name, value] of Object.entries(values)) filters.elements[name].value = value;
  applyFilters();
}

function goToPictures(values) {
  setFilters(values);
  gallery.scrollIntoView();
}

addClassOptions(filters.elements.label, job.classes.filter((entry) => entry.labelled));
addClassOptions(filters.elements.predicted, job.classes.filter((entry) => entry.predicted));
filters.addEventListener("input", applyFilters);
filters.addEventListener("change", applyFilters);
filters.elements.clear.addEventListener("click", () => setFilters({}));
applyFilters();
