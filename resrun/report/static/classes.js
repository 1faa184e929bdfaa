// The table of classes, and the histogram of confidence.

const classTable = document.querySelector("#classes table");
const percent = (share) => (Number.isNaN(share) ? "–" : `${(100 * share).toFixed(1)}%`);

// Each has a heading, a class's value, and that value as text.
const columns = job.labelled
  ? [
      ["Images", (entry) => total(entry.labelled), number],
      ["Missed", (entry) => total(entry.labelled) - entry.right, number],
      ["Precision", (entry) => entry.right / total(entry.predicted), percent],
      ["Recall", (entry) => entry.right / total(entry.labelled), percent],
    ]
  : [
      ["Images", (entry) => total(entry.predicted), number],
      ["Share", (entry) => total(entry.predicted) / imagesInJob, percent],
      ...(flag ? [["Unsure", (entry) => total(entry.predicted, "flagged"), number]] : []),
    ];
if (job.multiLabel) columns.push(["Threshold", (entry) => entry.threshold, percent]);

function classRow(entry) {
  const onclick = () => goToPictures({ [total(entry.labelled) ? "label" : "predicted"]: entry.index });
  const name = element("button", { className: "link", title: `Class ${entry.index}: ${entry.name}`, onclick }, entry.name);
  const cells = [name, ...columns.map(([, value, text]) => text(value(entry)))];
  return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
}

const classRows = job.classes.map((entry) => [entry, classRow(entry)]);

function sortClasses(heading, value) {
  const descending = heading.ariaSort !== "descending";
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = descending ? "descending" : "ascending";
  const key = ([entry]) => (Number.isNaN(value(entry)) ? Number.MAX_VALUE : value(entry) * (descending ? -1 : 1));
  classTable.tBodies[0].replaceChildren(...[...classRows].sort((a, b) => key(a) - key(b)).map(([, row]) => row));
}

const headings = [["Class", (entry) => -entry.index], ...columns].map(([title, value]) => {
  const heading = element("th", {}, element("button", { onclick: () => sortClasses(heading, value) }, title));
  return heading;
});
classTable.tHead.rows[0].append(...headings);
headings[job.labelled ? 2 : 1].firstChild.click();

const bars = job.bands[0].map((_, band) => job.bands.map((row) => row[band]));
const tallest = Math.max(...bars.map(sum));
bars.forEach((counts, band) => {
  const [plain, flagged] = [total(counts, "plain"), total(counts, "flagged")];
  const range = `${percentOfBand(band)} to ${percentOfBand(band + 1)}`;
  const title = `${range}: ${counted(plain + flagged, "image")}${flag ? `; ${flag}: ${number(flagged)}` : ""}`;
  const bar = element("button", { title, onclick: () => goToPictures({ least: band, most: band + 1 }) });
  for (const [className, count] of [["plain", plain], ["flagged", flagged]]) {
    if (count) bar.appendChild(element("span", { className })).style.height = `${(100 * count) / tallest}%`;
  }
  document.getElementById("histogram").append(bar);
});
