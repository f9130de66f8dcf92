// The choice of a model.

import { byId, patchChildren } from "./dom.js";
import { recall, remember } from "./storage.js";

const picker = byId("model");
let namesThatSee = [];
let hasPictures = false;

export function chosenModel() {
  return picker.value;
}

/** The daemon lists its default model first, so a new tab begins with that. */
export function offerModels(models) {
  const names = models.filter((model) => (model.kind ?? "chat") === "chat").map((model) => model.id);
  namesThatSee = models.filter((model) => model.capabilities?.includes("vision")).map((model) => model.id);
  offerNames(names);
  warnIfUnseen(hasPictures);
}

/** Says so, for as long as the chat has pictures and the chosen model does not see. */
export function warnIfUnseen(nowHasPictures) {
  hasPictures = nowHasPictures;
  const isUnseen = hasPictures && picker.value && !namesThatSee.includes(picker.value);
  const advice = namesThatSee.length ? `Choose one that does, such as ${namesThatSee[0]}.` : "Nor does any other here.";
  patchChildren(byId("unseen"), isUnseen ? [new Text(`This model does not see pictures. ${advice}`)] : []);
}

function offerNames(names) {
  const offered = Array.from(picker.options, (option) => option.value);
  // Rebuilding the list would close it in the hand of someone who is choosing.
  if (names.join("\n") === offered.join("\n")) return;
  const chosen = [recall("model"), picker.value].find((name) => names.includes(name));
  picker.replaceChildren(...names.map((name) => new Option(labelOf(name, names), name, false, name === chosen)));
}

// On a phone the publisher's name alone would fill the picker, so it shows only where it is needed.
function labelOf(name, names) {
  const withoutPublisher = (each) => each.split("/").at(-1);
  const label = withoutPublisher(name);
  return names.filter((each) => withoutPublisher(each) === label).length === 1 ? label : name;
}

picker.addEventListener("change", () => {
  remember("model", picker.value);
  warnIfUnseen(hasPictures);
});
