// Runs the conversation: asks, follows the answer, and keeps the view and the stored copy in step.

import { NotFound, TooLarge } from "./api.js";
import { clearCharts, drawCharts, noteToken, storeCharts } from "./charts.js";
import { addEvent, MAX_STORED_LENGTH, messagesFor, newTurn, storedTurns, storeTurns } from "./conversation.js";
import { byId, patchChildren } from "./dom.js";
import { focusBox, giveBack, setBusy } from "./message_box.js";
import { paced } from "./pacing.js";
import { warnIfUnseen } from "./picker.js";
import { storePictures } from "./pictures.js";
import { discardResponse, discardUnwanted, followResponse, startResponse } from "./responses.js";
import { followEnd } from "./scrolling.js";
import { draftPictures } from "./tray.js";
import { TurnView } from "./turn_view.js";

export class Chat {
  #turns = storedTurns();
  #views = [];
  #isPlain;
  // While an answer runs, this holds its turn, view and AbortController, and whether it is cut off.
  #running = null;
  #status = null;
  #whyNoStatus = "";
  #redrawSoon = paced(() => this.#redraw());

  constructor(isPlain) {
    this.#isPlain = isPlain;
    for (const turn of this.#turns) this.#addView(turn).update(this.#isPlain);
    drawCharts(this.#turns.at(-1)?.timings);
    followEnd();
  }

  /** Takes up what a reload interrupted. */
  resume() {
    discardUnwanted();
    const turn = this.#turns.at(-1);
    if (turn && !turn.ending) this.#follow(this.#begin(turn, this.#views.at(-1)));
  }

  async ask(question, pictures, model) {
    const turn = newTurn(question, pictures, model);
    const messages = messagesFor(this.#turns, turn);
    this.#turns.push(turn);
    clearCharts();
    const running = this.#begin(turn, this.#addView(turn));
    this.store();
    followEnd();
    try {
      turn.responseId = await startResponse(model, messages);
    } catch (error) {
      return this.#end(running, "failed", error instanceof TooLarge ? describeTooLarge(messages) : error.message);
    }
    if (running !== this.#running) return discardResponse(turn.responseId);
    this.store();
    await this.#follow(running);
  }

  stop() {
    if (this.#running) this.#end(this.#running, "stopped");
  }

  clear() {
    this.stop();
    this.#turns = [];
    this.#views = [];
    byId("turns").replaceChildren();
    clearCharts();
    this.store();
    focusBox();
  }

  /** Shows every answer as the model wrote it, or else as Markdown. */
  setPlain(isPlain) {
    this.#isPlain = isPlain;
    for (const view of this.#views) view.update(isPlain);
    this.#redraw();
  }

  noteStatus(status, whyNoStatus) {
    this.#status = status;
    this.#whyNoStatus = whyNoStatus;
    if (this.#running) this.#redrawSoon();
  }

  store() {
    storeCharts();
    const numLeftOut = storeTurns(this.#turns);
    const lost = numLeftOut === 1 ? "the first turn" : `the first ${numLeftOut} turns`;
    const limit = MAX_STORED_LENGTH.toLocaleString("en");
    const numUnstored = storePictures(this.#pictures(this.#turns.slice(numLeftOut)));
    const unstored = numUnstored === 1 ? "1 picture" : `${numUnstored} pictures`;
    const warnings = [
      numLeftOut && `A reload will lose ${lost}: this tab stores at most ${limit} characters, if the browser allows.`,
      numUnstored && `A reload will lose ${unstored}, for which this tab's storage has no room.`,
    ];
    patchChildren(byId("unsaved"), warnings.filter(Boolean).map((text) => new Text(`${text} `)));
    warnIfUnseen(this.#pictures(this.#turns.filter((turn) => turn.answer)).length > 0);
  }

  /** Lists the pictures of these turns, and then those of the message that is being written. */
  #pictures(turns) {
    return [...turns.flatMap((turn) => turn.pictures), ...draftPictures()];
  }

  #addView(turn) {
    const view = new TurnView(turn);
    this.#views.push(view);
    byId("turns").append(view.root);
    return view;
  }

  #begin(turn, view) {
    this.#running = { turn, view, controller: new AbortController(), isCutOff: false };
    setBusy(true);
    this.#redraw();
    return this.#running;
  }

  async #follow(running) {
    const { turn, controller } = running;
    const onEvent = (event) => {
      addEvent(turn, event);
      if (event.origin) noteToken(event.origin);
      if (turn.ending) this.#end(running, turn.ending, turn.error);
      else this.#redrawSoon();
    };
    const onConnection = (isConnected) => {
      running.isCutOff = !isConnected;
      this.#redrawSoon();
    };
    try {
      await followResponse(turn.responseId, turn.lastSeen, controller.signal, { onEvent, onConnection });
    } catch (error) {
      this.#end(running, "failed", error instanceof NotFound ? "The daemon no longer has this answer." : error.message);
    }
  }

  #end(running, ending, error = "") {
    // A turn that was stopped has been ended already, and the next one may be running.
    if (running !== this.#running) return;
    const { turn, controller } = running;
    controller.abort();
    turn.ending = ending;
    turn.error = describeFailure(error, turn);
    this.#redraw();
    this.#running = null;
    setBusy(false);
    this.store();
    // The tab now has all that it wants of the answer, so the daemon need not keep the chat.
    if (turn.responseId) discardResponse(turn.responseId);
    // Whoever presses Stop has done with the question.
    if (!turn.answer && turn.ending !== "stopped") giveBack(turn);
  }

  #redraw() {
    if (!this.#running) return;
    this.#running.view.update(this.#isPlain, this.#describeWait());
    drawCharts(this.#running.turn.timings);
  }

  #describeWait() {
    const { turn, isCutOff } = this.#running;
    const state = this.#status?.models.find((each) => each.name === turn.model)?.state;
    if (isCutOff) return `${this.#whyNoStatus} Reconnecting…`.trim();
    if (this.#whyNoStatus) return `${this.#whyNoStatus} Still waiting…`;
    if (state === "recovering") return "Waiting for the verifier to restart…";
    if (turn.answer || turn.reasoning) return "";
    const isLoading = this.#status?.status === "loading" || state === "loading";
    return isLoading ? "Waiting for the model to load…" : "Waiting for the first token…";
  }
}

function describeTooLarge(messages) {
  const advice = messages.length === 1 ? "" : ", or press New chat, which keeps the message";
  return `This is more than the server takes in one request. Send less${advice}.`;
}

/** Rewords those of the daemon's messages that were written for programmers. */
function describeFailure(message, turn) {
  const size = message.match(/maximum context length is (\d+ tokens)/)?.[1];
  // The daemon advises sending fewer messages, but it has dropped all the earlier ones already.
  if (size) {
    return `This message is too long for the model's context of ${size}. Shorten it, or choose a model with a larger context.`;
  }
  // The daemon counts the pictures of the whole conversation, and does not know their names.
  return message.replace(/^(?:The image|Image (\d+) of (\d+))(?= cannot be used)/, (words, number = 1, count = 1) => {
    return turn.pictures.at(number - count - 1)?.name ?? words;
  });
}
