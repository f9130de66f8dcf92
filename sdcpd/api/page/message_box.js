// The box that messages are written in, and its button.

import { byId } from "./dom.js";
import { recall, remember } from "./storage.js";
import { draftPictures, finishReading, setPictures } from "./tray.js";

const field = byId("question");
const button = byId("send");
let isBusy = false;

export function connectBox({ onSend, onStop }) {
  async function send() {
    // A message must not leave without a picture that was pasted just before.
    if (!(await finishReading()) || isBusy) return;
    // Spaces at the start may be the indentation of pasted code.
    const question = field.value.replace(/^\n+/, "").trimEnd();
    const pictures = draftPictures();
    if (!question && !pictures.length) return;
    setText("");
    setPictures([]);
    onSend(question, pictures);
  }

  button.addEventListener("click", (event) => {
    event.preventDefault();
    if (!hasTouchKeyboard()) field.focus();
    // The first click of a double click turns Send into Stop, or Stop into Send.
    if (event.detail > 1) return;
    if (isBusy) onStop();
    else send();
  });
  field.addEventListener("keydown", (event) => {
    // A keyboard on a screen has no Shift+Enter, so there Enter starts a line.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || hasTouchKeyboard()) return;
    event.preventDefault();
    if (!isBusy && !event.repeat) send();
  });
  field.addEventListener("input", noteText);
  setText(recall("draft") ?? "");
}

export function setBusy(isNowBusy) {
  isBusy = isNowBusy;
  button.textContent = isBusy ? "Stop" : "Send";
}

/** Puts back a question that got no answer, unless another has been begun meanwhile. */
export function giveBack({ question, pictures }) {
  if (field.value || draftPictures().length) return;
  setText(question);
  setPictures(pictures);
  // Enter sends it again, and whatever is typed takes its place instead of being joined to it.
  field.setSelectionRange(0, question.length);
}

export function focusBox() {
  field.focus();
}

function setText(text) {
  field.value = text;
  noteText();
}

/** Keeps the text across a reload, and makes the box as tall as the text. */
function noteText() {
  remember("draft", field.value);
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}

function hasTouchKeyboard() {
  return matchMedia("(pointer: coarse)").matches;
}
