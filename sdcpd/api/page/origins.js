// Colours rendered text by where its tokens came from.
//
// A run is a pair [end, origin]. It covers the answer's Markdown source from the end of the run
// before it up to, but not including, `end`.

import { element } from "./dom.js";

// The verifier's own tokens have no colour, and so need no element.
const COLOURED_ORIGINS = ["draft", "lookup"];
// This bounds the markup that may lie between two pieces of text, and with it the cost of a miss.
const MAX_MARKUP_LENGTH = 2000;

export function extendRuns(runs, end, origin) {
  const last = runs.at(-1);
  if (last?.[1] === origin) last[0] = end;
  else runs.push([end, origin]);
}

/**
 * Colours `root`, which was rendered from the part of `source` that begins at `start`.
 *
 * The Markdown library reports no positions. Rendering keeps the order of the text, though, so each
 * line is looked for just after the one before it.
 */
export function colourByOrigin(root, source, start, runs) {
  let position = start;

  function colourInto(fragment, text) {
    const gap = source.slice(position, position + MAX_MARKUP_LENGTH + text.length).indexOf(text);
    if (gap >= 0) {
      appendRuns(fragment, text, position + gap, runs);
      position += gap + text.length;
      return;
    }
    // A bullet or a checkbox is spelled otherwise in the source, and only its own word goes plain.
    const words = text.match(/\s*\S+|\s+/g);
    if (words.length === 1) fragment.append(text);
    else words.forEach((word) => colourInto(fragment, word));
  }

  for (const node of textNodesOf(root)) {
    // The library puts line ends of its own between tags.
    if (/^\n*$/.test(node.data)) continue;
    const fragment = new DocumentFragment();
    for (const line of node.data.match(/[^\n]+\n?|\n/g)) colourInto(fragment, line);
    fragment.normalize();
    node.replaceWith(fragment);
  }
}

function textNodesOf(root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  return nodes;
}

function appendRuns(fragment, text, start, runs) {
  let doneLength = 0;
  for (let index = indexOfRunAt(runs, start); doneLength < text.length; index++) {
    // Text that the daemon held back until the end belongs to no token.
    const [end, origin] = runs[index] ?? [Infinity, "verifier"];
    const part = text.slice(doneLength, end - start);
    fragment.append(COLOURED_ORIGINS.includes(origin) ? element("span", origin, part) : part);
    doneLength += part.length;
  }
}

function indexOfRunAt(runs, position) {
  let low = 0;
  let high = runs.length;
  while (low < high) {
    const middle = Math.floor((low + high) / 2);
    if (runs[middle][0] <= position) low = middle + 1;
    else high = middle;
  }
  return low;
}
