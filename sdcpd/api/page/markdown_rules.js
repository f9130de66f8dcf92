// Departs from CommonMark wherever that would drop or change what a model meant as text.
//
// Models write arithmetic, paths, LaTeX and HTML without escaping them. So entities and backslashes
// are shown as written, and so is any markup that is in doubt. emphasis.js has the rules for emphasis.

import { readMarks } from "./emphasis.js";
import { Marked, Tokenizer } from "./vendor/marked.esm.js";

// No other link can be followed from the page, and `handlers[0](event)` is not meant as one.
export const WEB_ADDRESS = /^(https?:\/\/|mailto:)/i;
const WORD = /\p{L}{2}|\p{Lo}/u;
// A formula on lines of its own. Any of them may begin with a sign, and would pass for a list.
const FORMULA = new RegExp(
  [/\$\$ *\n(?:.+\n)*?.*\$\$/, /\\\[ *\n(?:.+\n)*?.*\\\]/, /\\begin\{.*\n(?:.+\n)*?.*\\end\{.*/]
    .map((form) => `^ *${form.source} *$`)
    .join("|"),
  "m",
);
// These begin like a quotation or a list: `>>> print(1)`, `>= 5`, `> 5`, and cron's `* * * * * job`.
const NO_QUOTATION = /^ *>(?:\S| +\d(?!\d*[.)] ))/;
const NO_LIST = /^ *\* +\* +(?!\* *(?:\n|$))/;

// A rule that returns false leaves the text to the library's own, and one that returns nothing declines it.
const LIBRARYS_OWN = false;

function escaped(text) {
  return text.replace(/[&<>"]/g, (character) => `&#${character.charCodeAt(0)};`);
}

function verbatim(raw) {
  return { type: "verbatim", raw };
}

function firstLineOf(source) {
  return source.match(/.*/)[0];
}

function numCellsIn(row) {
  return row.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).length;
}

// This reads a formula as one block, and shows every block that is to stay as it was written.
const verbatimBlocks = {
  name: "verbatim",
  level: "block",
  start: (source) => source.split("\n\n", 1)[0].search(FORMULA),
  tokenizer(source) {
    const formula = /^ *[$\\]/.test(source) && source.match(new RegExp(FORMULA, "my"));
    if (formula) return verbatim(formula[0]);
    return NO_QUOTATION.test(source) || NO_LIST.test(source) ? verbatim(firstLineOf(source)) : undefined;
  },
  renderer: ({ raw }) => `<p>${escaped(raw.trimEnd())}</p>\n`,
};

const tokenizer = {
  // With these two rules off, HTML in an answer is ordinary text.
  html: () => undefined,
  tag: () => undefined,
  emStrong(source, masked) {
    return readMarks(this.lexer, source, masked);
  },
  // `readMarks` reads tildes too.
  del: () => undefined,
  // A short line of `=` or `-`, or one under a number, is part of a sum.
  lheading(source) {
    const [, text, underline] = this.rules.block.lheading.exec(source) ?? [];
    return text && WORD.test(text) && underline.length >= 3 ? LIBRARYS_OWN : undefined;
  },
  def(source) {
    const definition = Tokenizer.prototype.def.call(this, source);
    return WEB_ADDRESS.test(definition?.href ?? "") ? definition : undefined;
  },
  // The library drops the cells that a row has too many, as when one holds `P(A|B)`.
  table(source) {
    const table = Tokenizer.prototype.table.call(this, source);
    const isRagged = table?.raw.split("\n").some((row) => numCellsIn(row) > table.header.length);
    return isRagged ? verbatim(table.raw) : table;
  },
};

const renderer = {
  text: (token) => (token.tokens ? LIBRARYS_OWN : escaped(token.raw)),
  // A backslash may end the line, and the next may be indented.
  br: ({ raw }) => raw.replace(/ *\n/, "<br>"),
  paragraph({ raw }) {
    // The library takes the indentation off, which changes the meaning of code that has no fence.
    return /\n[ \t]+\S/.test(raw) ? `<p>${marked.parseInline(raw.trimEnd())}</p>\n` : LIBRARYS_OWN;
  },
  // A list of sources is written as definitions, whether or not any link uses them.
  def: ({ raw }) => `<p>${marked.parseInline(raw.trimEnd())}</p>\n`,
  link({ href, raw, text }) {
    if (!WEB_ADDRESS.test(href)) return escaped(raw);
    return raw.startsWith("<") ? `&lt;<a href="${escaped(href)}">${escaped(text)}</a>&gt;` : LIBRARYS_OWN;
  },
  // Loading an image would tell its host whatever the model put in the address.
  image({ href, raw, text }) {
    return WEB_ADDRESS.test(href) ? `<a href="${escaped(href)}">${escaped(text || href)}</a>` : escaped(raw);
  },
  // The library keeps only the first word after the opening fence.
  code({ text, lang }) {
    return `<pre title="${escaped(lang ?? "")}"><code>${escaped(text.replace(/\n$/, ""))}\n</code></pre>\n`;
  },
  // Each item keeps the number that the model gave it. A sign stays too, in a list without any word.
  list({ items, ordered, raw }) {
    const keepsMarkers = ordered || !WORD.test(raw);
    const rows = items.map((item) => {
      const written = item.raw.match(/\S+/)[0];
      const marker = keepsMarkers || written === "+" ? written : "•";
      return `<li><span class="marker">${marker} </span><div>${this.parser.parse(item.tokens)}</div></li>\n`;
    });
    const tag = ordered ? "ol" : "ul";
    return `<${tag}>\n${rows.join("")}</${tag}>\n`;
  },
  checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
};

// Without `breaks`, a poem or an address would run together on one line.
export const marked = new Marked({ breaks: true, extensions: [verbatimBlocks], tokenizer, renderer });
