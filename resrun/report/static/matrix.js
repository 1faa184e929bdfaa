// The confusion matrix. With many classes it shows a part: the commonest confusions, or one class and its rivals.

const matrix = document.getElementById("matrix");
const cellPanel = document.getElementById("cell");
const WHOLE_MATRIX = 20;
const PART = 12;

function classesToShow(focus) {
  const all = [...classes.keys()];
  if (all.length <= WHOLE_MATRIX) return all;
  const shown = new Set(focus === undefined ? [] : [focus]);
  for (const [label, predicted] of job.mistakes) {
    const wanted = focus === undefined || label === focus || predicted === focus;
    if (wanted && new Set([...shown, label, predicted]).size <= PART) shown.add(label).add(predicted);
  }
  return shown.size ? [...shown] : all.slice(0, PART);
}

function showCell(label, predicted) {
  const chosen = matching({ label, predicted }).sort((a, b) => b.dataset.confidence - a.dataset.confidence);
  const name = (index) => element("bdi", {}, classes.get(index).name);
  cellPanel.querySelector("h3").replaceChildren("Labelled ", name(label), ", predicted ", name(predicted));
  cellPanel.querySelector("p").textContent = pictured(chosen.length, cellCount(label, predicted));
  for (const button of matrix.querySelectorAll("button")) button.ariaPressed = button.value === `${label},${predicted}`;
  showCards(cellPanel, chosen, 6, cardCopy);
}

function matrixCell(label, predicted) {
  const count = cellCount(label, predicted);
  if (!count) return element("td", { className: "empty" }, count === undefined ? "?" : "·");
  const title = `Labelled ${classes.get(label).name}, predicted ${classes.get(predicted).name}: ${number(count)}`;
  const className = label === predicted ? "plain" : "flagged";
  const onclick = () => {
    navigate({ cell: `${label},${predicted}` });
    moveToCards(cellPanel, cellPanel, "nearest"); // on a phone, they are below the matrix
  };
  const button = element("button", { className, title, ariaLabel: title, onclick, value: `${label},${predicted}` }, number(count));
  // The root keeps a few mistakes visible beside a full diagonal.
  button.style.setProperty("--share", Math.sqrt(count / total(classes.get(label).labelled)));
  return element("td", {}, button);
}

// What is left of a row or a column, beside the cells that are shown.
function otherCell(side, index, counts) {
  const entry = classes.get(index);
  const count = total(side === "label" ? entry.labelled : entry.predicted) - sum(counts.map((shown) => shown ?? 0));
  if (!count) return element("td", { className: "empty" }, "·");
  const onclick = () => goToPictures({ [side]: index, outcome: "flagged" });
  const title = `All the mistakes ${side === "label" ? "labelled" : "predicted"} ${entry.name}`;
  return element("td", {}, element("button", { className: "other", title, onclick }, number(count)));
}

function showMatrix(focus) {
  const shown = classesToShow(focus);
  const partial = shown.length < job.classesInJob || job.mistakesLeftOut > 0;
  const heading = (scope, text) => element("th", { scope, title: text }, element("span", {}, text));
  const names = [...shown.map((index) => classes.get(index).name), ...(partial ? ["other"] : [])];
  const rows = shown.map((label) => [
    ...shown.map((predicted) => matrixCell(label, predicted)),
    ...(partial ? [otherCell("label", label, shown.map((predicted) => cellCount(label, predicted)))] : []),
  ]);
  if (partial) {
    rows.push(shown.map((index) => otherCell("predicted", index, shown.map((label) => cellCount(label, index)))));
  }
  matrix.className = shown.length <= 7 ? "roomy" : "";
  matrix.replaceChildren(
    element("tr", {}, element("td"), ...names.map((name) => heading("col", name))),
    ...rows.map((cells, place) => element("tr", {}, heading("row", names[place]), ...cells)),
  );
}

function worstCell(shown) {
  const worst = job.mistakes.find((cell) => cell.slice(0, 2).every((index) => shown.includes(index)));
  return worst ?? [shown[0], shown[0]];
}

if (matrix) {
  const focus = document.getElementById("focus");
  document.getElementById("focus-field").hidden = classes.size <= WHOLE_MATRIX;
  addClassOptions(focus, job.classes);
  focus.addEventListener("change", () => navigate({ focus: focus.value, cell: undefined }));
  watch(["focus"], (index) => {
    focus.value = classIn(index) ?? "";
    showMatrix(classIn(index));
  });
  watch(["focus", "cell"], (index, text = "") => {
    const cell = text.split(",").map(classIn);
    showCell(...(cell.length === 2 && !cell.includes(undefined) ? cell : worstCell(classesToShow(classIn(index)))));
  });
}
