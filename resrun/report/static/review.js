// The cards of an audit's findings, and the dialog in which they are decided one after another.

const review = document.getElementById("review");
const reviewTitle = document.getElementById("review-title");
const figures = [...review.querySelectorAll("figure")];
const FIRST_CARDS = 60;
let current; // the finding in the dialog
let stepping; // the list of classes that made the last step. Going on through it amends that step

const className = (index) => element("bdi", {}, classes[index].name);
const scoreOf = ({ kind, score }) => (kind === "unreadable" ? "" : `score ${score.toFixed(4)}`);

function picture({ image }) {
  const missing = element("span", { className: "missing" }, "No picture");
  if (!images[image].url) return missing;
  const made = element("img", { alt: "", loading: "lazy", onerror: () => made.replaceWith(missing) });
  return Object.assign(made, { src: images[image].url });
}

function showDecision(holder, { image, label }) {
  const decision = decisions.get(image);
  const words = { [KEEP]: ["kept"], [DROP]: ["dropped"] }[decision];
  const outcome = decision === undefined ? [] : [" ", element("b", {}, "→ ", ...(words ?? [className(decision)]))];
  holder.querySelector(".label").replaceChildren("labelled ", className(label), ...outcome);
  holder.classList.toggle("dropped", decision === DROP);
}

function findingCard(finding) {
  const sides = finding.sides.map((side) => {
    const path = element("p", { className: "path" }, element("bdi", {}, images[side.image].path));
    const square = element("div", { className: "square" }, picture(side));
    const figure = element("figure", {}, square, element("p", { className: "label" }), path);
    showDecision(figure, side);
    return figure;
  });
  const hint = finding.kind === "label" ? ["more like ", className(finding.suggested), ", "] : [];
  const parts = [element("div", { className: "sides" }, ...sides), element("p", {}, ...hint, scoreOf(finding))];
  const onclick = () => navigate({ finding: finding.index });
  const card = element("article", { className: "card", tabIndex: 0, role: "button", onclick }, ...parts);
  card.dataset.finding = finding.index;
  return card;
}

// The label that a finding suggests for one of its images: for the other of a pair, the first one's.
function suggestion({ suggested, sides }, place) {
  return suggested === null ? undefined : place ? sides[0].label : suggested;
}

function fillReview(index) {
  if (!(current = findings[index])) return false;
  const section = document.getElementById(current.kind);
  const alike = findings.filter(({ kind }) => kind === current.kind);
  const place = `${number(alike.indexOf(current) + 1)} of ${number(alike.length)}`;
  reviewTitle.textContent = [`${section.querySelector("h2").textContent}: ${place}`, scoreOf(current)].filter(Boolean).join(", ");
  const [own, other] = current.sides;
  const sameFile = own.image === other?.image ? " This is one file, listed twice, so a decision holds for both rows." : "";
  document.getElementById("review-note").textContent = section.querySelector("p").textContent + sameFile;
  figures.forEach((figure, place) => {
    const side = current.sides[place];
    if ((figure.hidden = !side)) return;
    figure.querySelector(".square").replaceChildren(picture(side));
    figure.querySelector(".path bdi").textContent = images[side.image].path;
    const suggested = suggestion(current, place);
    figure.querySelector(".suggest").hidden = suggested === undefined;
    if (suggested !== undefined) figure.querySelector(".suggest span").replaceChildren("Relabel as ", className(suggested));
  });
  stepping = undefined;
  showDecisions();
  reviewTitle.focus(); // the button that had the focus may be hidden now
  review.scrollTop = 0;
  return true;
}

function showDecisions() {
  for (const card of document.querySelectorAll(".card")) {
    card.querySelectorAll("figure").forEach((figure, place) => showDecision(figure, findings[card.dataset.finding].sides[place]));
  }
  current?.sides.forEach((side, place) => {
    const [figure, decision] = [figures[place], decisions.get(side.image)];
    showDecision(figure, side);
    for (const [name, value] of Object.entries(choices(place))) {
      figure.querySelector(`.${name}`).ariaPressed = decision !== undefined && decision === value;
    }
    figure.querySelector("select").value = classes[decision] ? decision : side.label;
  });
  const decided = `${number(findings.filter(isDecided).length)} of ${counted(findings.length, "finding")} decided`;
  const progress = `${decided}; ${counted(correctionRows().length, "correction")}.`;
  for (const each of document.querySelectorAll(".progress")) each.textContent = progress;
  for (const each of document.querySelectorAll(".undo")) each.disabled = !steps.length;
  document.getElementById("previous").disabled = !current?.index;
  document.getElementById("next").disabled = current === findings.at(-1);
}

// The decision of each button below a picture, by the button's class. To keep a copy or a stray says nothing of its
// label, so a new label from another finding stays.
function choices(place) {
  const earlier = current.kind === "label" ? undefined : classes[decisions.get(current.sides[place].image)];
  return { keep: earlier?.index ?? KEEP, drop: DROP, suggest: suggestion(current, place) };
}

function step(by) {
  if (findings[current.index + by]) navigate({ finding: current.index + by }, true);
}

// The other image of a pair is decided in passing, and only the first leads on.
function choose(place, name) {
  const decision = current.sides[place] && choices(place)[name];
  if (decision === undefined) return;
  decide(current, current.sides[place].image, decision);
  stepping = undefined;
  showDecisions();
  if (!place) step(1);
}

function undo() {
  if (!steps.length) return;
  const finding = undoStep();
  stepping = undefined;
  showDecisions();
  navigate({ finding: finding.index }, review.open);
}

figures.forEach((figure, place) => {
  for (const name of ["keep", "drop", "suggest"]) figure.querySelector(`.${name}`).onclick = () => choose(place, name);
  const list = figure.querySelector("select");
  addClassOptions(list, classes);
  list.onchange = () => {
    if (decide(current, current.sides[place].image, Number(list.value), stepping === list)) stepping = list;
    showDecisions();
  };
  list.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    list.onchange();
    reviewTitle.focus();
    if (!place) step(1);
  };
});

document.addEventListener("keydown", (event) => {
  const [key, place] = [event.key.toLowerCase(), Number(event.shiftKey)];
  const inDialog = {
    k: () => choose(place, "keep"),
    d: () => choose(place, "drop"),
    s: () => choose(place, "suggest"),
    r: () => figures[place].querySelector("select").focus(),
    arrowleft: () => step(-1),
    arrowright: () => step(1),
  };
  const withControl = event.ctrlKey || event.metaKey;
  const keys = withControl ? (event.shiftKey ? {} : { z: undo }) : { u: undo, ...(review.open && inDialog) };
  if (!keys[key] || event.altKey || (event.target.matches("select") && !withControl)) return; // letters search a list
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) keys[key](); // a key that is held would decide images unseen
});

document.getElementById("previous").onclick = () => step(-1);
document.getElementById("next").onclick = () => step(1);
document.getElementById("start")?.addEventListener("click", () => {
  navigate({ finding: findings.find((finding) => !isDecided(finding))?.index ?? 0 });
});
for (const button of document.querySelectorAll(".undo")) button.onclick = undo;
for (const button of document.querySelectorAll(".save")) button.onclick = saveCorrections;
for (const section of document.querySelectorAll("[data-kind]")) {
  showCards(section, findings.filter(({ kind }) => kind === section.dataset.kind), FIRST_CARDS, findingCard);
}
addEventListener("storage", () => {
  loadSteps(); // another tab has this audit open too
  stepping = undefined;
  showDecisions();
});
showDecisions();
watchDialog(review, "finding", fillReview);
