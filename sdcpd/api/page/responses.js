// Starts a background response, follows it through lost connections, and deletes it afterwards.

import { call, callForJson, persist } from "./api.js";
import { recall, remember } from "./storage.js";

const PATH = "v1/responses";
const SETTINGS = { background: true, temperature: 0.7, truncation: "auto", include: ["origins"] };
const LAST_EVENTS = ["response.completed", "response.incomplete", "response.failed"];
// The daemon breaks a silence within 10 s, so a connection that is silent for this long is dead.
const SILENCE_LIMIT_MS = 25_000;
const SILENCE_CHECK_MS = 1000;
const UNWANTED_NAME = "unwanted-1";
// Beyond this many, the oldest are left to expire.
const MAX_UNWANTED = 100;

// By id, these promises settle once this tab has let go of a response that it follows.
const followed = new Map();

/** Returns the id. This cannot be aborted, since a response whose id never came could not be cancelled. */
export async function startResponse(model, input) {
  const body = JSON.stringify({ model, input, ...SETTINGS });
  return (await callForJson(PATH, { method: "POST", body })).id;
}

/**
 * Gives `onEvent` each event after the one numbered `lastSeen`, or all if that is null.
 *
 * It goes on until the last event, an abort, or a refusal that waiting cannot cure. `onConnection`
 * is told whenever a connection is made or lost.
 */
export function followResponse(id, lastSeen, signal, { onEvent, onConnection }) {
  async function readToEnd(connection, noteLife) {
    const after = lastSeen === null ? "" : `&starting_after=${lastSeen}`;
    const response = await call(`${PATH}/${id}?stream=true${after}`, { signal: connection });
    onConnection(true);
    for await (const line of linesOf(response)) {
      signal.throwIfAborted();
      noteLife();
      // The other lines are blank, name the event, or are comments that keep the connection alive.
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      lastSeen = event.sequence_number;
      onEvent(event);
      if (LAST_EVENTS.includes(event.type)) return;
    }
    throw new Error("The stream ended before the response did.");
  }

  const attempt = () => untilSilent(readToEnd, signal);
  const following = asFollower(id, () => persist(attempt, { signal, onFailure: () => onConnection(false) }));
  followed.set(id, following);
  return following.finally(() => followed.delete(id));
}

/** Cancels and deletes a response as soon as the daemon can be reached, even after a reload. */
export async function discardResponse(id) {
  const storeUnwanted = (...added) => {
    const ids = [...unwanted().filter((each) => each !== id), ...added];
    remember(UNWANTED_NAME, JSON.stringify(ids.slice(-MAX_UNWANTED)));
  };
  storeUnwanted(id);
  await followed.get(id)?.catch(() => {});
  const attempt = () => untilSilent((signal) => call(`${PATH}/${id}`, { method: "DELETE", signal }));
  // A refusal means that it has gone already, or that this tab may not delete it.
  if (!(await hasFollower(id))) await persist(attempt).catch(() => {});
  storeUnwanted();
}

/** Takes up the discarding that a reload interrupted. */
export function discardUnwanted() {
  for (const id of unwanted()) discardResponse(id);
}

function unwanted() {
  return JSON.parse(recall(UNWANTED_NAME) ?? "[]");
}

// A duplicated tab follows the same response. Each holds a lock, and the last to let go deletes it.
async function asFollower(id, work) {
  return (await heldLocks()) ? navigator.locks.request(id, { mode: "shared" }, work) : work();
}

async function hasFollower(id) {
  return (await heldLocks())?.some((lock) => lock.name === id);
}

/** There are no locks where storage is forbidden, nor over plain HTTP from another machine. */
async function heldLocks() {
  return (await navigator.locks?.query().catch(() => null))?.held;
}

/** Runs `work` with a signal, which aborts with `outer` or when `work` has long noted no life. */
async function untilSilent(work, outer) {
  const controller = new AbortController();
  const abort = () => controller.abort();
  // Timers stand still while a laptop sleeps. The date does not, so the loss shows as it wakes.
  let heardAt = Date.now();
  const timer = setInterval(() => {
    if (Math.abs(Date.now() - heardAt) > SILENCE_LIMIT_MS) abort();
  }, SILENCE_CHECK_MS);
  outer?.addEventListener("abort", abort);
  try {
    return await work(controller.signal, () => {
      heardAt = Date.now();
    });
  } finally {
    clearInterval(timer);
    outer?.removeEventListener("abort", abort);
  }
}

/** Yields whole lines only, so that an event that was cut in two comes again. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
