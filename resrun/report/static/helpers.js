// What every page's scripts use. Users' text only ever becomes a text node or a property, never markup.

const number = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (counts) => counts.reduce((total, count) => total + count, 0);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function addClassOptions(select, entries) {
  const byName = new Intl.Collator("en", { numeric: true });
  const sorted = [...entries].sort((a, b) => byName.compare(a.name, b.name));
  for (const entry of sorted) select.append(new Option(entry.name, entry.index));
}

// Fill a section's grid with cards for the first of these items. Its button adds more, twice as many each time.
function showCards(section, items, count, cardOf) {
  const [grid, more] = [".cards", ".more"].map((selector) => section.querySelector(selector));
  const extendTo = (end) => {
    for (const item of items.slice(grid.children.length, end)) grid.append(cardOf(item));
    more.hidden = items.length <= end;
    more.textContent = `Show more (${number(items.length - end)} left)`;
    more.onclick = () => {
      extendTo(3 * end);
      grid.children[end].focus();
    };
  };
  grid.replaceChildren();
  extendTo(count);
}

// Bring `part` into view, and put the keyboard's focus on `target`, which is in it.
function moveTo(part, target = part, block = "start") {
  if (target.tabIndex < 0) target.tabIndex = -1;
  target.focus({ preventScroll: true });
  part.scrollIntoView({ block });
}

function moveToCards(part, section, block) {
  moveTo(part, section.querySelector(".card") ?? part, block);
}

document.addEventListener("keydown", (event) => {
  if (!["Enter", " "].includes(event.key) || !event.target.matches(".card")) return;
  event.preventDefault(); // or the same key would press a button in the dialog that opens
  event.target.click();
});
