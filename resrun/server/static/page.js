// The queue of uploads.
const AT_ONCE = 3, BYTES_AT_ONCE = 500_000;  // uploads share the link, and each has its own deadline
const OUTAGE_SECONDS = 120, PROBE_SECONDS = 10;
const BUSY_TRIES = 30, BROKEN_TRIES = 3;
const GATEWAY_STATUSES = [502, 503, 504];
const [target, choose, files, chooseFolder, folder, login, keyBox, status, retry, notice, results] =
  "target choose files choose-folder folder login key status retry notice results"
    .split(" ").map(id => document.getElementById(id));
const options = [...new URLSearchParams(location.search)]
  .filter(([name]) => ["topk", "min_probability"].includes(name));
const cards = [], queue = [], sending = new Set();
let key = "";
let server = "unknown";  // or "probing", "away", "locked" or "ready"

const sleep = seconds => new Promise(done => setTimeout(done, 1000 * seconds));
const headersFor = key => key ? {Authorization: `Bearer ${key}`} : {};
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function add(found) {
  const {photos, skipped} = photosAmong(found), added = photos.map(photo => new Card(photo));
  notice.textContent = (photos.length ? "" : "That folder has no photos. ")
    + (skipped ? `Skipped ${counted(skipped, "file")}: hidden, or with no image suffix.` : "");
  const list = document.createDocumentFragment();
  for (const card of added) {
    cards.push(card);
    list.append(card.element);
  }
  results.prepend(list);
  enqueue(added);
}

function enqueue(some) {
  for (const card of some) {
    card.mark("waiting", "Waiting");
    card.busyTries = card.brokenTries = 0;
    queue.push(card);
  }
  advance();
}

function fitsBesideOthers(card) {
  const bytes = [card, ...sending].reduce((sum, each) => sum + (each.file?.size ?? 0), 0);
  return !sending.size || (sending.size < AT_ONCE && bytes <= BYTES_AT_ONCE);
}

function advance() {
  if (server === "unknown" && queue.length) probe();
  while (server === "ready" && queue.length && fitsBesideOthers(queue[0])) {
    const card = queue.shift();
    sending.add(card);
    classify(card).catch(error => card.mark("failed", `Failed: ${error.message}`)).finally(() => {
      sending.delete(card);
      if (card.state === "waiting") {
        card.mark("waiting", "Waiting");
        queue.unshift(card);
      }
      advance();
    });
  }
  showStatus();
}

function showStatus() {
  const {waiting, classified, unsure, failed} = Card.counts;
  const counts = `${classified} classified, ${unsure} unsure, ${failed} failed`;
  if (server === "locked") status.textContent = key ? "That key was refused." : "";
  else if (server === "away") status.textContent = `Waiting for the server. ${waiting} to go: ${counts}`;
  else status.textContent = waiting ? `${waiting} to go: ${counts}` : cards.length ? `Done: ${counts}` : "";
  retry.hidden = !failed;
  retry.textContent = `Retry ${failed} failed`;
}

// The status of a GET, or 0 if no answer comes.
async function statusOf(path) {
  const settings = {headers: headersFor(key), cache: "no-store", signal: AbortSignal.timeout(1000 * PROBE_SECONDS)};
  return fetch(path, settings).then(response => response.status, () => 0);
}

const isUp = async () => ![0, ...GATEWAY_STATUSES].includes(await statusOf("health"));

// Wait until the server is up, and try the key, so that no photo is uploaded only to be refused.
async function probe() {
  server = "probing";
  for (const end = Date.now() + 1000 * OUTAGE_SECONDS; !await isUp(); await sleep(1)) {
    server = "away";
    showStatus();
    if (Date.now() < end) continue;
    for (const card of queue.splice(0)) card.mark("failed", `Failed: the server was away for ${OUTAGE_SECONDS} s`);
    server = "unknown";
    return advance();
  }
  if (await statusOf("v2") === 401) askForKey();
  else server = "ready";
  advance();
}

function askForKey() {
  server = "locked";
  login.hidden = false;
  keyBox.focus();
}

// Send one photo. It throws the cause of a failure, and leaves the card waiting if it is to be sent again.
async function classify(card) {
  const {file} = card, sentKey = key;
  if (!await isReadable(file)) throw Error("the browser cannot read it. It may be protected, changed or moved");
  card.mark("waiting", "Sending");
  const query = new URLSearchParams(await card.hasPicture() ? options : [...options, ["thumbnail", true]]);
  let response, text;
  try {
    response = await fetch(`classify?${query}`, {method: "POST", body: file, headers: headersFor(sentKey)});
    text = await response.text();
  } catch {
    response = null;
  }
  if (response?.status === 401) {
    if (server === "ready" && sentKey === key) askForKey();  // a late refusal says nothing of a newer key
    return;
  }
  if (!response || GATEWAY_STATUSES.includes(response.status)) {
    if (!await isUp()) {
      if (server === "ready") server = "unknown";
      return;
    }
    const mayRetry = response?.status === 503 ? ++card.busyTries < BUSY_TRIES : ++card.brokenTries < BROKEN_TRIES;
    if (mayRetry) return sleep(Math.min(PROBE_SECONDS, Number(response?.headers.get("Retry-After")) || 1));
  }
  card.show(resultOf(response, text, file));
}

function resultOf(response, text, file) {
  const size = `${(file.size / 1e6).toFixed(1)} MB`;
  if (!response) throw Error(`the connection kept breaking. Its ${size} may be too much for this link or a proxy`);
  let answer;
  try {
    answer = JSON.parse(text);
  } catch {}  // a proxy's page
  if (response.ok && answer?.[0]?.predictions) return answer[0];
  const error = (answer?.[0] ?? answer)?.error;
  if (typeof error === "string") throw Error(error);
  if (response.status === 413) throw Error(`its ${size} is over the upload limit of a proxy (status 413)`);
  throw Error(`a proxy answered in place of the server (status ${response.status})`);
}

choose.onclick = () => files.click();
chooseFolder.onclick = () => folder.click();
files.onchange = folder.onchange = ({target: input}) => { add(named(input.files)); input.value = ""; };
retry.onclick = () => { choose.focus({preventScroll: true}); enqueue(cards.filter(card => card.state === "failed")); };
login.onsubmit = event => {
  event.preventDefault();
  [key, keyBox.value, login.hidden, server] = [keyBox.value.trim(), "", true, "unknown"];
  choose.focus();
  advance();
};
addEventListener("paste", ({clipboardData}) => clipboardData.files.length && add(named(clipboardData.files)));
addEventListener("dragover", event => { event.preventDefault(); target.classList.add("over"); });
addEventListener("dragleave", () => target.classList.remove("over"));
addEventListener("drop", event => {
  event.preventDefault();
  target.classList.remove("over");
  if (event.dataTransfer.files.length) dropped(event.dataTransfer).then(add);
  else notice.textContent = "That was not a file. Save the photo first, then drop it here.";
});
