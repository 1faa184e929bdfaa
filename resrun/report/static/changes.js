// With --against: the answers that the model has fixed and broken, by class.

const changes = document.getElementById("changes");
const changedPanel = document.getElementById("changed");
const CHANGES = { fixed: "Fixed", broken: "Broken" };

// An undefined `index` stands for whole answers, of any class.
const changeCount = (change, index) => Number((index === undefined ? changes.dataset : classes.get(index))[change] ?? 0);

function showChanged(change, index) {
  const isChosen = (card) => (index === undefined ? card.change === change : has(card[change] ?? "", index));
  const chosen = cards.filter((card) => isChosen(card.dataset)).sort((a, b) => b.dataset.confidence - a.dataset.confidence);
  const subject = index === undefined ? [" answers"] : [": ", element("bdi", {}, classes.get(index).name)];
  changedPanel.querySelector("h3").replaceChildren(CHANGES[change], ...subject);
  changedPanel.querySelector("p").textContent = pictured(chosen.length, changeCount(change, index));
  for (const button of changes.querySelectorAll(".link")) button.ariaPressed = button.value === `${change},${index ?? "all"}`;
  showCards(changedPanel, chosen, 8, cardCopy);
}

function changeRow(name, images, index) {
  const counts = Object.keys(CHANGES).map((change) => {
    const [count, value] = [changeCount(change, index), `${change},${index ?? "all"}`];
    const onclick = () => {
      navigate({ changed: value });
      moveToCards(changedPanel, changedPanel, "nearest");
    };
    const ariaLabel = `${name}: ${number(count)} ${change}`;
    return count ? element("button", { className: "link", value, ariaLabel, onclick }, number(count)) : "0";
  });
  return element("tr", {}, ...[name, number(images), ...counts].map((cell) => element("td", {}, cell)));
}

if (changes) {
  const gain = (entry) => entry.fixed - entry.broken;
  const changed = job.classes.filter((entry) => entry.fixed || entry.broken).sort((a, b) => gain(a) - gain(b));
  const rows = changed.map((entry) => changeRow(entry.name, total(entry.labelled), entry.index));
  changes.querySelector("tbody").append(changeRow("All images", imagesInJob), ...rows);
  watch(["changed"], (text = "") => {
    const [change, index] = text.split(",");
    if (Object.hasOwn(CHANGES, change)) showChanged(change, classIn(index));
    else showChanged(changeCount("broken") ? "broken" : "fixed");
  });
}
