// The turns of the conversation as plain data, and their keeping across a reload.

import { extendRuns } from "./origins.js";
import { Picture } from "./pictures.js";
import { recall, remember } from "./storage.js";

// This counts characters of JSON. Browsers allow a site at least two and a half times as many.
export const MAX_STORED_LENGTH = 1_000_000;
// A tab may outlive an upgrade, so a turn may lack a newer member. Any other change needs a new name.
const STORED_NAME = "turns-1";
const CONNECTION_BROKE = "The connection broke before the answer ended.";
// These are the endings of a turn, by the status of its response.
const ENDINGS = { completed: "stop", incomplete: "length", cancelled: "stopped", failed: "failed" };

export function newTurn(question, pictures, model) {
  return {
    question,
    pictures,
    // This is the model that was asked, and then the one that answers, as the daemon names it.
    model,
    // These name the daemon's response, and the last of its events that the turn includes.
    responseId: null,
    lastSeen: null,
    reasoning: "",
    answer: "",
    // These say where each stretch of the answer came from, as origins.js describes.
    runs: [],
    // This is null while the answer runs, and then one of `ENDINGS`.
    ending: null,
    error: "",
    timings: null,
    // This counts the oldest messages that were dropped, so that the rest would fit the context.
    numDropped: 0,
  };
}

export function addEvent(turn, { type, sequence_number: number, delta, origin, response }) {
  turn.lastSeen = number;
  if (type === "response.reasoning_text.delta") turn.reasoning += delta;
  if (type === "response.output_text.delta") {
    turn.answer += delta;
    extendRuns(turn.runs, turn.answer.length, origin);
  }
  if (!response) return;
  turn.model = response.model;
  turn.timings = response.timings ?? null;
  turn.numDropped = response.dropped?.messages ?? turn.numDropped;
  turn.ending = ENDINGS[response.status] ?? null;
  turn.error = response.error?.message ?? "";
}

/** Leaves out the turns that got no answer, since many templates insist that roles alternate. */
export function messagesFor(turns, newest) {
  const past = turns
    .filter((turn) => turn.answer)
    .flatMap((turn) => [questionOf(turn), { role: "assistant", content: turn.answer }]);
  return [...past, questionOf(newest)];
}

/** The pictures come first, so that their KV still serves when the question is changed. */
function questionOf({ question, pictures }) {
  if (!pictures.length) return { role: "user", content: question };
  const text = question ? [{ type: "input_text", text: question }] : [];
  return { role: "user", content: [...pictures.map((picture) => picture.part()), ...text] };
}

/** Stores the newest turns that fit, and returns how many were left out. */
export function storeTurns(turns) {
  const kept = [];
  let length = "[]".length;
  for (const turn of turns.toReversed()) {
    const json = JSON.stringify(turn);
    length += json.length + ",".length;
    if (length > MAX_STORED_LENGTH) break;
    kept.unshift(json);
  }
  const wasStored = remember(STORED_NAME, `[${kept.join(",")}]`);
  return wasStored ? turns.length - kept.length : turns.length;
}

export function storedTurns() {
  try {
    const turns = JSON.parse(recall(STORED_NAME) ?? "[]");
    for (const turn of turns) turn.pictures = (turn.pictures ?? []).map(Picture.recalled);
    // A page that went away before it had learnt the id of its response cannot find it again.
    const isLost = (turn) => !turn.ending && !turn.responseId;
    return turns.map((turn) => (isLost(turn) ? { ...turn, ending: "failed", error: CONNECTION_BROKE } : turn));
  } catch {
    return [];
  }
}
