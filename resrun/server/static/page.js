// Names of files and classes only ever go into the page as text nodes.
const AT_ONCE = 3, TRIES = 30;
const [target, choose, files, login, key, status, results] =
  ["target", "choose", "files", "login", "key", "status", "results"].map(id => document.getElementById(id));
const options = new URLSearchParams(
  [...new URLSearchParams(location.search)].filter(([name]) => ["topk", "min_probability"].includes(name)));
const waiting = [];
let sending = 0;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function add(chosen) {
  const cards = [...chosen].map(file => {
    const picture = make("img", {alt: "", src: URL.createObjectURL(file), onerror: () => picture.remove()});
    const note = make("p", {className: "note"}, "Waiting");
    const card = make("li", {}, picture, make("h2", {}, make("bdi", {}, file.name)), note);
    waiting.push({file, card, note, tries: 0});
    return card;
  });
  results.prepend(...cards);
  send();
}

function send() {
  while (login.hidden && sending < AT_ONCE && waiting.length) {
    const job = waiting.shift();
    sending++;
    classify(job)
      .catch(() => job.note.textContent = "The server did not answer.")
      .finally(() => { sending--; send(); });
  }
  const left = sending + waiting.length;
  status.textContent = !login.hidden ? (key.value ? "That key was refused." : "") : left ? `${left} to go` : "Done";
}

async function classify(job) {
  const headers = key.value ? {Authorization: `Bearer ${key.value.trim()}`} : {};
  const response = await fetch(`classify?${options}`, {method: "POST", body: job.file, headers});
  if (response.status === 401) {
    login.hidden = false;
    key.focus();
    return waiting.unshift(job);
  }
  if (response.status === 503 && ++job.tries < TRIES) {
    await new Promise(done => setTimeout(done, 1000 * (response.headers.get("Retry-After") || 1)));
    return waiting.unshift(job);
  }
  const answer = await response.json();
  const {error, unsure, predictions = []} = response.ok ? answer[0] : answer;
  job.note.textContent = error ?? (unsure ? "Unsure" : "");
  job.card.append(make("ol", {}, ...predictions.map(({label, probability}) => make(
    "li", {},
    make("bdi", {}, label),
    make("span", {}, `${(100 * probability).toFixed(1)}%`),
    make("progress", {value: probability, ariaHidden: "true"}),
  ))));
}

choose.onclick = () => files.click();
files.onchange = () => { add(files.files); files.value = ""; };
login.onsubmit = event => { event.preventDefault(); login.hidden = true; choose.focus(); send(); };
addEventListener("paste", event => event.clipboardData.files.length && add(event.clipboardData.files));
addEventListener("dragover", event => { event.preventDefault(); target.classList.add("over"); });
addEventListener("dragleave", () => target.classList.remove("over"));
addEventListener("drop", event => {
  event.preventDefault();
  target.classList.remove("over");
  if (event.dataTransfer.files.length) add(event.dataTransfer.files);
  else status.textContent = "That was not a file. Save the photo first, then drop it here.";
});
