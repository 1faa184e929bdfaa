// The photos among what a user gives. A photo is {name, file}; one that cannot be opened has no file.
// `isKept` marks what gets a card whatever its name: a file given by itself, or a folder that cannot be listed.
const SUFFIXES = document.getElementById("files").accept.split(",").slice(1);
const HIDDEN = /\/(\.|(__MACOSX|@eaDir)(\/|$))/;

// A folder's photos in sorted order, judged by name as `resrun classify` does, and the number of other files.
function photosAmong(found) {
  const isPhoto = ({name}) => !HIDDEN.test(name) && SUFFIXES.some(suffix => name.toLowerCase().endsWith(suffix));
  const photos = found.filter(each => each.isKept || isPhoto(each));
  const byName = new Intl.Collator(undefined, {numeric: true}).compare;
  return {photos: photos.sort((a, b) => byName(a.name, b.name)), skipped: found.length - photos.length};
}

function named(files) {
  return [...files].map(file => ({name: file.webkitRelativePath || file.name, file, isKept: !file.webkitRelativePath}));
}

// A drop's items can be read only until its event handler returns, so all are opened before the first await.
async function dropped(transfer) {
  const items = [...transfer.items].filter(item => item.kind === "file");
  const opened = items.map(item => [item.webkitGetAsEntry(), item.getAsFile()]);
  return (await Promise.all(opened.map(([entry, file]) => entry?.isDirectory ? walk(entry) : named([file])))).flat();
}

async function walk(entry) {
  const name = entry.fullPath.slice(1), found = [];
  try {
    if (HIDDEN.test(name)) return [{name}];
    if (entry.isFile) return [{name, file: await new Promise((...ends) => entry.file(...ends))}];
    const reader = entry.createReader();  // Chromium lists a hundred entries at a time
    for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length;) {
      found.push(await Promise.all(some.map(walk)));
    }
  } catch {
    found.push({name, isKept: entry.isDirectory});
  }
  return found.flat(2);
}

async function isReadable(file) {
  try {
    await (file.size ? file.slice(0, 1) : file).arrayBuffer();
    return true;
  } catch {
    return false;
  }
}
