// Talks to the daemon, and turns each way of failing into an error that a person can read.

import { recall, remember } from "./storage.js";

// A frozen daemon still accepts connections, so only a time limit shows that it is not answering.
const REPORT_LIMIT_MS = 4000;
// The pause before another attempt doubles from the first of these to the second.
const MIN_PAUSE_MS = 250;
const MAX_PAUSE_MS = 3000;

const NO_ANSWER = "The daemon does not answer.";

export class KeyRefused extends Error {}
export class TooLarge extends Error {}
/** The daemon itself has refused the request, and would do so again. */
export class Refused extends Error {}
export class NotFound extends Refused {}

const keyChanges = new EventTarget();
let key = recall("key") ?? "";

export function useKey(text) {
  key = text.trim();
  remember("key", key);
  keyChanges.dispatchEvent(new Event("change"));
}

// The browser throws on a header with a character beyond Latin-1, such as a curly quote, just as it
// does when the network is down. Sent as its UTF-8 bytes, any key reaches the daemon to be judged.
function authorization() {
  const bytes = new TextEncoder().encode(key.replace(/\p{Cc}/gu, "?"));
  return `Bearer ${Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")}`;
}

function whyKeyWasRefused() {
  if (!key) return "This daemon needs an API key.";
  if (/^["'‘“„]|["'’”]$/.test(key)) return "The API key is wrong. Try it without the quotes.";
  return "The API key is wrong.";
}

export async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = authorization();
  let response;
  try {
    response = await fetch(path, { ...options, headers, cache: "no-store" });
  } catch {
    throw new Error(NO_ANSWER);
  }
  if (response.ok) return response;
  if (response.status === 401) throw new KeyRefused(whyKeyWasRefused());
  if (response.status === 413) throw new TooLarge();
  // A proxy in front of the daemon refuses in a shape of its own.
  const body = await response.json().catch(() => null);
  if (!body?.error?.message) throw new Error(`The server answered with status ${response.status}.`);
  if (response.status === 404) throw new NotFound(body.error.message);
  const mayPass = response.status === 429 || response.status >= 500;
  throw mayPass ? new Error(body.error.message) : new Refused(body.error.message);
}

export async function callForJson(path, options) {
  const response = await call(path, options);
  try {
    return await response.json();
  } catch {
    throw new Error(NO_ANSWER);
  }
}

export function getReport(path) {
  return callForJson(path, { signal: AbortSignal.timeout(REPORT_LIMIT_MS) });
}

/** Repeats `attempt` until it succeeds, the daemon refuses it for good, or `signal` aborts. */
export async function persist(attempt, { signal, onFailure } = {}) {
  for (let pauseMs = MIN_PAUSE_MS; ; pauseMs = Math.min(2 * pauseMs, MAX_PAUSE_MS)) {
    signal?.throwIfAborted();
    const triedKey = key;
    try {
      return await attempt();
    } catch (error) {
      if (error instanceof Refused || signal?.aborted) throw error;
      onFailure?.();
      await new Promise((resolve) => {
        signal?.addEventListener("abort", resolve);
        // A refused key stays refused, and each try would be another line in the daemon's log.
        if (error instanceof KeyRefused && key === triedKey) keyChanges.addEventListener("change", resolve, { once: true });
        else setTimeout(resolve, pauseMs);
      });
    }
  }
}
