// Names of files and classes only ever go into the page as text nodes.
const REASONS = {
  "low-probability": "its best class is below the minimum probability",
  "unknown": "it is unlike the training images, whatever its probability",
  "below-thresholds": "no class reached its threshold",
};

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// One photo on the page. Its state is "waiting", "classified", "unsure" or "failed".
class Card {
  static counts = {waiting: 0, classified: 0, unsure: 0, failed: 0};

  constructor({name, file}) {
    this.file = file;
    this.picture = make("img", {alt: "", loading: "lazy", src: file ? URL.createObjectURL(file) : "data:,"});
    this.note = make("p", {className: "note"});
    this.element = make("li", {}, this.picture, make("h2", {}, make("bdi", {}, name)), this.note);
    this.loaded = new Promise(settle => this.picture.onload = this.picture.onerror = event => {
      this.picture.hidden = event.type === "error";
      settle();
    });
  }

  // Whether this browser can show the file. Most cannot show HEIC or TIFF.
  async hasPicture() {
    this.picture.loading = "eager";
    await this.loaded;
    return !this.picture.hidden;
  }

  mark(state, note) {
    if (this.state) Card.counts[this.state]--;
    Card.counts[state]++;
    this.element.className = this.state = state;
    this.note.textContent = note;
  }

  show({predictions, unsure, reason, thumbnail}) {
    this.mark(...unsure ? ["unsure", `Unsure: ${REASONS[reason]}`] : ["classified", ""]);
    if (thumbnail) this.picture.src = thumbnail;
    this.element.append(make("ol", {}, ...predictions.map(({label, probability}) => make(
      "li", {},
      make("bdi", {}, label),
      make("span", {}, `${(100 * probability).toFixed(1)}%`),
      make("progress", {value: probability, ariaHidden: "true"}),
    ))));
  }
}
