// What the page shows is kept after the # of its address, so that Back, a reload and a copied link all work.

const view = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const watchers = [];
const leftFrom = new Map(); // the control that was used to leave each address, for Back to focus again

// Call `show` with these keys' values now, and whenever one of them changes.
function watch(keys, show) {
  let shown;
  const update = () => {
    const values = keys.map((key) => view()[key]);
    if (shown !== (shown = JSON.stringify(values))) show(...values);
  };
  watchers.push(update);
  update();
}

// An undefined value removes its key. With `replace`, Back skips the present view.
function navigate(changes, replace = false) {
  const entries = Object.entries({ ...view(), ...changes }).filter(([, value]) => value !== undefined && value !== "");
  if (!replace) leftFrom.set(location.hash, document.activeElement);
  const state = replace ? history.state : { canGoBack: true };
  history[replace ? "replaceState" : "pushState"](state, "", `#${new URLSearchParams(entries)}`);
  watchers.forEach((update) => update());
}

// The dialog is open while the address has `key`, if `fill` finds something to show for its value.
function watchDialog(dialog, key, fill) {
  const leave = () => (history.state?.canGoBack ? history.back() : navigate({ [key]: undefined }, true));
  watch([key], (value) => {
    if (value === undefined || !fill(Number(value))) dialog.close();
    else if (!dialog.open) dialog.showModal();
  });
  dialog.addEventListener("close", () => dialog.open || view()[key] === undefined || leave());
  dialog.addEventListener("click", ({ target }) => (target === dialog || target.matches(".close")) && dialog.close());
}

addEventListener("popstate", () => {
  watchers.forEach((update) => update());
  leftFrom.get(location.hash)?.focus({ preventScroll: true });
});

// Followed as usual, a link to a section would replace the rest of the address.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    navigate({});
    moveTo(document.getElementById(link.hash.slice(1)) ?? document.querySelector("main"));
  });
}
