// Filtering the pictures.

const gallery = document.getElementById("pictures");
const filters = gallery.querySelector("form");
const FIRST_CARDS = 60;
const FILTERS = ["label", "predicted", "outcome", "least", "most", "order"];
const filterDefaults = Object.fromEntries(FILTERS.map((name) => [name, filters.elements[name].value]));
const imagesInJob = sum(job.bands.flat());

// Whether a card's list of classes has this one. Undefined stands for any.
const has = (list, index) => index === undefined || list.split(" ").includes(String(index));

// Confidence is in bands, from `least` up to before `most`.
function matching({ label, predicted, outcome, least = 0, most = Infinity }) {
  return cards.filter(({ dataset: card }) => {
    const inRange = least <= Number(card.band) && Number(card.band) < most;
    return inRange && has(card.label, label) && has(card.predicted, predicted) && isOutcome(outcome, card.outcome);
  });
}

// How many of the whole job's images match, or undefined if the page has no such count.
function countInJob({ label, predicted, outcome, least, most }) {
  if (label === undefined && predicted === undefined) {
    return total(job.bands.map((row) => sum(row.slice(least, most))), outcome);
  }
  if (least > 0 || most < job.bands[0].length) return undefined;
  if (predicted === undefined) return total(classes.get(label).labelled, outcome);
  if (label === undefined) return total(classes.get(predicted).predicted, outcome);
  if (job.multiLabel) return label === predicted && outcome === undefined ? cellCount(label, label) : undefined;
  return isOutcome(outcome, label === predicted ? "plain" : "mistake") ? cellCount(label, predicted) : 0;
}

function applyFilters() {
  const fields = filters.elements;
  const value = (name) => (fields[name].value === "" ? undefined : Number(fields[name].value));
  const wanted = Object.fromEntries(FILTERS.map((name) => [name, value(name)]));
  wanted.outcome = fields.outcome.value || undefined;
  const chosen = matching(wanted).sort((a, b) => wanted.order * (a.dataset.confidence - b.dataset.confidence));
  for (const slider of [fields.least, fields.most]) {
    slider.ariaValueText = slider.labels[0].querySelector("span span").textContent = percentOfBand(slider.value);
  }
  const inJob = countInJob(wanted) ?? (cards.length === imagesInJob ? chosen.length : undefined);
  gallery.querySelector("#matching").textContent = pictured(chosen.length, inJob);
  showCards(gallery, chosen, FIRST_CARDS, cardCopy);
}

let lastFilter; // moving one slider or list step by step is one step for Back

function setFilters(values, changed) {
  const given = (name) => (String(values[name]) === filterDefaults[name] ? undefined : values[name]);
  navigate(Object.fromEntries(FILTERS.map((name) => [name, given(name)])), changed && lastFilter === changed);
  lastFilter = changed;
}

function goToPictures(values) {
  setFilters(values);
  moveToCards(filters, gallery);
}

addClassOptions(filters.elements.label, job.classes.filter((entry) => total(entry.labelled)));
addClassOptions(filters.elements.predicted, job.classes.filter((entry) => total(entry.predicted)));
filters.addEventListener("input", ({ target }) => target.type === "range" && applyFilters());
filters.addEventListener("change", ({ target }) => setFilters(Object.fromEntries(new FormData(filters)), target));
filters.addEventListener("focusout", () => (lastFilter = undefined));
addEventListener("popstate", () => (lastFilter = undefined));
filters.elements.clear.addEventListener("click", () => setFilters({}));
watch(FILTERS, (...values) => {
  FILTERS.forEach((name, place) => {
    const field = filters.elements[name];
    field.value = values[place] ?? filterDefaults[name];
    if (field.selectedIndex < 0) field.value = filterDefaults[name]; // the address is of another job's page
  });
  applyFilters();
});
