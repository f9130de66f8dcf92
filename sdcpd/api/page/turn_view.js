// Shows one turn: the question with its pictures, the reasoning, the answer, and what became of it.

import { AnswerText } from "./answer_text.js";
import { copyButton } from "./clipboard.js";
import { element, patchChildren } from "./dom.js";

export class TurnView {
  #turn;
  #text = new AnswerText();
  #summary = element("summary", "");
  #thought = new Text();
  #reasoning = element("details", "reasoning", this.#summary, element("div", "thought", this.#thought));
  #notices = element("div", "notices");
  #figures = element("span", "figures");
  #model = element("span", "model");
  #copy = copyButton("Copy answer", () => this.#turn.answer);
  #footer = element("footer", "", this.#copy, this.#model, this.#figures);
  #wasThinking = false;

  constructor(turn) {
    this.#turn = turn;
    this.#notices.setAttribute("role", "status");
    const pictures = element("div", "pictures", ...turn.pictures.map((picture) => picture.view()));
    const asked = [pictures, element("p", "user", turn.question)];
    this.root = element("article", "turn", ...asked, this.#reasoning, this.#text.root, this.#notices, this.#footer);
  }

  /** `waiting` says what a running turn waits for, if anything. */
  update(isPlain, waiting = "") {
    const turn = this.#turn;
    this.#updateReasoning();
    if (isPlain) this.#text.showPlain(turn.answer, turn.runs);
    else this.#text.update(turn.answer, turn.runs, Boolean(turn.ending));
    const notices = turn.ending ? noticesOfEnd(turn) : [waiting && notice("waiting", waiting)];
    patchChildren(this.#notices, notices.filter(Boolean));
    this.#footer.hidden = !turn.ending || !(turn.answer || turn.reasoning);
    this.#copy.hidden = !turn.answer;
    this.#model.textContent = turn.model ?? "";
    this.#figures.textContent = turn.timings ? describeTimings(turn.timings) : "";
  }

  #updateReasoning() {
    const { reasoning, answer, ending } = this.#turn;
    const isThinking = Boolean(reasoning) && !answer && !ending;
    this.#reasoning.hidden = !reasoning.trim();
    this.#thought.appendData(reasoning.slice(this.#thought.length));
    // It opens as thinking begins and folds as thinking ends. At other times the reader decides.
    if (isThinking !== this.#wasThinking) this.#reasoning.open = isThinking;
    this.#wasThinking = isThinking;
    patchChildren(this.#summary, [new Text(isThinking ? "Thinking…" : "Reasoning")]);
  }
}

function notice(kind, text) {
  return element("p", `notice ${kind}`, text);
}

function noticesOfEnd(turn) {
  const failovers = turn.timings?.failovers;
  const restarts = failovers === 1 ? "a restart" : `${failovers} restarts`;
  return [
    noticeOfEnding(turn),
    turn.numDropped && noticeOfDropped(turn.numDropped),
    failovers && notice("good", `Carried through ${restarts} of the verifier or the daemon, with nothing lost.`),
  ];
}

function noticeOfDropped(count) {
  const messages = count === 1 ? "message" : `${count} messages`;
  return notice("dropped", `The chat has outgrown the context, so the model did not see the oldest ${messages}.`);
}

function noticeOfEnding({ ending, error, answer, reasoning }) {
  switch (ending) {
    case "failed":
      return notice("bad", answer || reasoning ? `Cut off. ${error}` : error);
    case "length":
      return notice("warning", "Cut off at the length limit.");
    case "stopped":
      return notice("warning", "Stopped.");
    default:
      return answer.trim() ? null : notice("warning", "The model gave an empty answer.");
  }
}

function describeTimings({ predicted_n: count, prompt_ms: waitedMs, cache_n: cached, ...drafts }) {
  const tokens = count === 1 ? "1 token" : `${count} tokens`;
  // After a restart of the daemon, these two would be those of reading the answer back.
  const first = !drafts.failovers && `the first after ${(waitedMs / 1000).toFixed(2)} s, with ${cached} of the prompt cached`;
  const accepted = drafts.draft_n && `${drafts.draft_n_accepted} of ${drafts.draft_n} drafted tokens accepted`;
  return [tokens, first, accepted].filter(Boolean).join("; ");
}
