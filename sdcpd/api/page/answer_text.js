// Shows an answer as it grows: its Markdown, or its plain text.

import { copyButton } from "./clipboard.js";
import { element, patchChildren } from "./dom.js";
import { blocksOf, renderBlocks } from "./markdown.js";
import { colourByOrigin } from "./origins.js";

// The last block may still grow, and may yet join the one before it, as "2" does on becoming "2.".
const NUM_OPEN_BLOCKS = 2;

/** Blocks that can no longer change are settled, so an update costs only as much as the open ones. */
export class AnswerText {
  root = element("div", "answer");
  // The first `#numSettledNodes` children of the root show the first `#settledLength` characters.
  #settledLength = 0;
  #numSettledNodes = 0;

  update(source, runs, isWhole) {
    // A link may be defined far from its use, so the whole answer is read once more at its end.
    if (isWhole) this.#unsettle();
    try {
      const blocks = blocksOf(source.slice(this.#settledLength));
      const settling = blocks.slice(0, isWhole ? 0 : countClosed(blocks, source, this.#settledLength));
      const settledNodes = nodesFor(settling, source, this.#settledLength, runs);
      for (const block of settling) this.#settledLength += block.raw.length;
      const openNodes = nodesFor(blocks.slice(settling.length), source, this.#settledLength, runs);
      patchChildren(this.root, [...settledNodes, ...openNodes], this.#numSettledNodes);
      this.#numSettledNodes += settledNodes.length;
    } catch {
      // Quotes or lists that nest thousands deep overflow the parser's stack.
      this.showPlain(source, runs);
    }
  }

  showPlain(source, runs) {
    this.#unsettle();
    const paragraph = element("p", "plain", source);
    colourByOrigin(paragraph, source, 0, runs);
    patchChildren(this.root, source ? [paragraph] : []);
  }

  #unsettle() {
    this.#settledLength = 0;
    this.#numSettledNodes = 0;
  }
}

function countClosed(blocks, source, start) {
  const firstOpen = blocks.filter((block) => block.type !== "space").at(-NUM_OPEN_BLOCKS);
  let count = 0;
  let position = start;
  // Where the library has tidied a block's source, its length says nothing, and it stays open.
  while (firstOpen && blocks[count] !== firstOpen && source.startsWith(blocks[count].raw, position)) {
    position += blocks[count].raw.length;
    count += 1;
  }
  return count;
}

function nodesFor(blocks, source, start, runs) {
  if (!blocks.length) return [];
  const fragment = renderBlocks(blocks);
  colourByOrigin(fragment, source, start, runs);
  fragment.querySelectorAll("pre").forEach(frameCode);
  return [...fragment.children];
}

function frameCode(pre) {
  // The title holds whatever followed the opening fence, which is usually the language.
  const language = pre.title;
  pre.removeAttribute("title");
  const bar = element("div", "code-bar", element("span", "", language), copyButton("Copy", codeBeside));
  const frame = element("div", "code", bar);
  pre.replaceWith(frame);
  frame.append(pre);
}

// The line end that closes the block is left out, so that a pasted command does not run at once.
function codeBeside(button) {
  return button.closest(".code").querySelector("pre").textContent.replace(/\n$/, "");
}
