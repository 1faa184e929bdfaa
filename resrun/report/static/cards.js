// An image's card, its activation maps, and the closer look that a click on it opens.

const cards = [...document.querySelectorAll("#pictures .card")];
const mapSwitch = document.getElementById("maps");
const MAP_PIXELS = 56;
// Red, green, blue and opacity, from the least evidence to the most. Lightness rises all the way.
const SHADES = [[8, 6, 40, 185], [60, 16, 110, 150], [190, 55, 85, 125], [250, 140, 10, 120], [255, 245, 130, 135]];

const mix = (a, b, share) => a + (b - a) * share;

// The two neighbours of a place along a row of `count` values, and how far it is towards the second.
function between(place, count) {
  const inside = Math.min(Math.max(place, 0), count - 1);
  return [Math.floor(inside), Math.ceil(inside), inside % 1];
}

// Values are interpolated before they are coloured, so that the colours between two cells are on the scale.
function paint(canvas) {
  if (canvas.width === MAP_PIXELS) return;
  const values = Uint8Array.from(atob(canvas.dataset.map), (letter) => letter.charCodeAt(0));
  const columns = Number(canvas.dataset.columns);
  const rows = values.length / columns;
  const image = new ImageData(MAP_PIXELS, MAP_PIXELS);
  for (let y = 0; y < MAP_PIXELS; y++) {
    const [top, bottom, down] = between(((y + 0.5) * rows) / MAP_PIXELS - 0.5, rows);
    for (let x = 0; x < MAP_PIXELS; x++) {
      const [left, right, across] = between(((x + 0.5) * columns) / MAP_PIXELS - 0.5, columns);
      const along = (row) => mix(values[row * columns + left], values[row * columns + right], across);
      const value = mix(along(top), along(bottom), down) / 255;
      const [low, high, share] = between(value * (SHADES.length - 1), SHADES.length);
      for (let part = 0; part < 4; part++) {
        image.data[4 * (y * MAP_PIXELS + x) + part] = mix(SHADES[low][part], SHADES[high][part], share);
      }
    }
  }
  canvas.width = canvas.height = MAP_PIXELS;
  canvas.getContext("2d").putImageData(image, 0, 0);
}

const paintFirstMap = (card) => mapSwitch?.checked && card.querySelectorAll("canvas:first-of-type").forEach(paint);

function cardCopy(card) {
  const copy = card.cloneNode(true);
  copy.querySelectorAll("canvas").forEach((canvas) => canvas.removeAttribute("width")); // a copy is blank
  copy.onclick = () => navigate({ image: card.dataset.number });
  paintFirstMap(copy);
  return copy;
}

const detail = document.getElementById("detail");

function fillDetail(imageNumber) {
  const card = cards.find((each) => Number(each.dataset.number) === imageNumber);
  if (!card) return false;
  const copy = cardCopy(card);
  const square = copy.querySelector(".square");
  const maps = [...square.querySelectorAll("canvas")].map((canvas) => square.removeChild(canvas));
  const figure = (caption, picture) => element("figure", {}, picture, element("figcaption", {}, caption));
  const views = maps.map((canvas, place) => {
    const picture = square.cloneNode(true);
    paint(picture.appendChild(canvas));
    return figure(`Evidence for ${canvas.dataset.name}${place ? ", on the same scale" : ""}`, picture);
  });
  const squares = element("div", { className: "views" }, figure("What the model saw", square), ...views);
  detail.dataset.outcome = card.dataset.outcome;
  detail.querySelector(".body").replaceChildren(squares, ...copy.children);
  return true;
}

watchDialog(detail, "image", fillDetail);
if (mapSwitch) {
  mapSwitch.addEventListener("change", () => navigate({ maps: mapSwitch.checked ? "on" : undefined }));
  watch(["maps"], (value) => {
    mapSwitch.checked = document.body.classList.toggle("maps", value === "on");
    document.querySelectorAll(".card").forEach(paintFirstMap);
  });
}

const notable = document.getElementById("notable");
if (notable) {
  const ranked = cards.filter((card) => card.dataset.rank).sort((a, b) => a.dataset.rank - b.dataset.rank);
  showCards(notable, ranked, 12, cardCopy);
}
