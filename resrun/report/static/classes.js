// The table of classes, and the histogram of confidence.

const classTable = document.querySelector("#classes table");
const percent = (share) => (Number.isNaN(share) ? "–" : `${(100 * share).toFixed(1)}%`);
const imagesInJob = sum(job.bands.flat());

// Each has a heading, a class's value, and that value as text.
const columns = job.labelled
  ? [
      ["Images", (entry) => entry.labelled, number],
      ["Missed", (entry) => entry.labelled - rightOf(entry), number],
      ["Precision", (entry) => rightOf(entry) / entry.predicted, percent],
      ["Recall", (entry) => rightOf(entry) / entry.labelled, percent],
    ]
  : [
      ["Images", (entry) => entry.predicted, number],
      ["Share", (entry) => entry.predicted / imagesInJob, percent],
      ...(flag ? [["Unsure", (entry) => entry.flagged, number]] : []),
    ];

function classRow(entry) {
  const onclick = () => goToPictures({ [entry.labelled ? "label" : "predicted"]: entry.index });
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

const tallest = Math.max(...job.bands[0].map((plain, band) => plain + job.bands[1][band]));
job.bands[0].forEach((plain, band) => {
  const flagged = job.bands[1][band];
  const range = `${percentOfBand(band)} to ${percentOfBand(band + 1)}`;
  const title = `${range}: ${counted(plain + flagged, "image")}${flag ? `; ${flag}: ${number(flagged)}` : ""}`;
  const bar = element("button", { title, onclick: () => goToPictures({ least: band, most: band + 1 }) });
  for (const [className, count] of [["plain", plain], ["flagged", flagged]]) {
    if (count) bar.appendChild(element("span", { className })).style.height = `${(100 * count) / tallest}%`;
  }
  document.getElementById("histogram").append(bar);
});
