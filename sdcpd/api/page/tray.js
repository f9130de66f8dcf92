// The pictures of the message that is being written: pasting, dropping, choosing and removing them.

import { byId, element } from "./dom.js";
import { FORMATS, Picture } from "./pictures.js";
import { recall, remember } from "./storage.js";

const MAX_PICTURES = 20;

const list = byId("tray");
const chooser = byId("files");
let pictures = [];
let onChange;
// Files are read one after another, which keeps their order. This is null while none is being read.
let reading = null;

export function connectTray(onEachChange) {
  onChange = onEachChange;
  chooser.accept = FORMATS.join(",");
  byId("attach").addEventListener("click", () => chooser.click());
  chooser.addEventListener("change", () => {
    add([...chooser.files]);
    // Otherwise choosing the same file again would be no change.
    chooser.value = "";
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // An office program puts a picture of the copied text beside the text itself.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    add([...files]);
  });
  for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, followDrag);
  const stored = JSON.parse(recall("draft-pictures") ?? "[]").map(Picture.recalled);
  setPictures(stored.filter((picture) => picture.url));
  report(stored.filter((picture) => !picture.url).map(({ name }) => `${name} was lost in the reload.`));
}

export function draftPictures() {
  return pictures;
}

export function setPictures(newPictures) {
  pictures = newPictures;
  list.replaceChildren(...pictures.map(thumbnail));
  remember("draft-pictures", JSON.stringify(pictures));
  report([]);
  onChange();
}

/** Waits for the files that are being read, and returns whether all of them were taken. */
export async function finishReading() {
  let problems = [];
  while (reading) problems = await reading;
  return !problems.length;
}

function followDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  // The browser would leave the page to show the file.
  event.preventDefault();
  byId("box").classList.toggle("target", event.type === "dragover");
  if (event.type === "drop") add([...event.dataTransfer.files]);
}

function add(files) {
  const ownReading = Promise.resolve(reading).then(async (earlierProblems) => {
    const problems = [...(earlierProblems ?? []), ...(await read(files))];
    report(problems);
    if (reading === ownReading) reading = null;
    return problems;
  });
  reading = ownReading;
  byId("question").focus();
}

/** Returns what was wrong with the files that it did not take. */
async function read(files) {
  const problems = [];
  for (const file of files) {
    if (pictures.length >= MAX_PICTURES) return [...problems, `A message takes at most ${MAX_PICTURES} pictures.`];
    try {
      const picture = await Picture.read(file);
      setPictures([...pictures, picture]);
    } catch (error) {
      problems.push(error.message);
    }
  }
  return problems;
}

/** Shows the problems, and tells a screen reader what the message now holds. */
function report(problems) {
  byId("refused").textContent = problems.join(" ");
  const names = pictures.map((picture) => picture.name).join(", ");
  byId("attached").textContent = names && `Attached: ${names}`;
}

function thumbnail(picture, index) {
  const remove = Object.assign(element("button", "remove", "×"), { type: "button" });
  remove.setAttribute("aria-label", `Remove ${picture.name}`);
  remove.addEventListener("click", (event) => {
    // The second click of a double click would fall on the next picture.
    if (event.detail > 1) return;
    setPictures(pictures.toSpliced(index, 1));
    (list.querySelectorAll("button")[index] ?? byId("question")).focus();
  });
  return element("li", "", picture.view(), remove);
}
