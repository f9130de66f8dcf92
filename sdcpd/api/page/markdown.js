// Turns a model's Markdown into elements that are safe to show.

import { marked, WEB_ADDRESS } from "./markdown_rules.js";
import DOMPurify from "./vendor/purify.es.mjs";

// The library should write nothing else. The sanitiser is there for the day that it does.
const ALLOWED = {
  ALLOWED_TAGS: [
    ...["p", "br", "hr", "blockquote", "pre", "ul", "ol", "li", "h1", "h2", "h3", "h4", "h5", "h6"],
    ...["a", "code", "del", "em", "strong", "div", "span", "table", "thead", "tbody", "tr", "th", "td"],
  ],
  ALLOWED_ATTR: ["align", "class", "href", "title"],
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
};

/** Splits the source into top-level blocks. Each has its `type`, and its source as `raw`. */
export function blocksOf(source) {
  return marked.lexer(source);
}

export function renderBlocks(blocks) {
  const fragment = DOMPurify.sanitize(marked.parser(blocks), { ...ALLOWED, RETURN_DOM_FRAGMENT: true });
  for (const link of fragment.querySelectorAll("a")) {
    if (WEB_ADDRESS.test(link.getAttribute("href") ?? "")) {
      link.target = "_blank";
      link.rel = "noopener noreferrer";
    } else {
      link.replaceWith(...link.childNodes);
    }
  }
  return fragment;
}
