// Tells emphasis from the asterisks, underscores and tildes that are part of the text.
//
// CommonMark finds emphasis in `2*3*4`, `__init__` and `5~10 or 20~30`, and drops the marks. Here marks
// count only around whole words. A doubtful one is shown, since that loses nothing.

const MARKS = /^(?:\*+|_+|~+)/;
const TYPES = { "*": ["em"], _: ["em"], "**": ["strong"], __: ["strong"], "~~": ["del"], "***": ["em", "strong"] };

// Chinese and Japanese put no spaces between words, and Korean none before a particle.
const UNSPACED = String.raw`\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}\uff0c\uff1a\uff1b\uff01\uff1f`;
const PICTURE = String.raw`\p{Extended_Pictographic}\ufe0f`;

function pattern(before, after) {
  return new RegExp(before + after, "uy");
}

// Each pattern says what may stand before the marks, and then what may follow them. A single mark is
// also a sign of multiplication, a pointer or a wildcard, as in `(.*)` and `'*'`, so its rules are stricter.
const SINGLE = {
  opens: pattern(
    String.raw`(?:(?<=^|[\s(\[\p{Pi}–—])|(?<=["'])(?!.["']))`,
    String.raw`.[\p{L}\p{N}\p{Sc}\p{Pi}(\["'*_~¿¡${PICTURE}]`,
  ),
  closes: pattern(
    String.raw`(?<![\s(\[{/^\\=-]|\(\.)(?!(?<=["']).["'])`,
    String.raw`.(?:$|[\s)\],;:!?"'\p{Pf}\p{Pd}…]|\.(?![\p{L}\p{N}]))`,
  ),
};
// Several marks may be a power or a glob, as in `2**-1` and `src/**/a`.
const SEVERAL = {
  opens: pattern(
    String.raw`(?:(?<=^|[\s\p{Ps}\p{Pi}\p{Pd}"':>${UNSPACED}${PICTURE}])|(?<=\/)(?=\*+[\p{L}\p{N}]))`,
    String.raw`(.)\1+(?!\1)\S`,
  ),
  closes: pattern(
    String.raw`(?<![\s(\[{^])(?!(?<=\/)\*+\/|\*+[-+.]\d)`,
    String.raw`(?:(.)\1+(?!\1)(?:$|[^\p{L}\p{N}]|[${UNSPACED}])|(?<=[:.!?]))`,
  ),
};

// These are text although their marks stand where emphasis would: `__init__`, `_a_b_` and `**/tmp/**`.
const NAME_OR_GLOB = /^(?:__\w+__|_\w+_\w+_|\*\*\/.*\/\*\*)$/s;
// Emphasis that begins inside brackets also ends there, unlike the marks in `(*cmp)(void*, void*)`.
const CLOSES_BRACKET = /^[^(]*\)/;
// This is emphasis although it ends within a word, as in `**N**ational`.
const INITIALS = /^\*\*\p{L}+\*\*(?=\p{L})/u;

/**
 * Returns the token for the marks at the start of `source`, which is emphasis or else text.
 *
 * `masked` is the whole paragraph, of which `source` is the end, with its code and links blanked out.
 */
export function readMarks(lexer, source, masked) {
  const marks = source.match(MARKS)?.[0];
  if (!marks) return undefined;
  const raw = source.slice(0, lengthOfEmphasis(marks, masked, masked.length - source.length));
  const isPointer = masked[masked.length - source.length - 1] === "(" && CLOSES_BRACKET.test(raw);
  if (!raw || isPointer || NAME_OR_GLOB.test(raw)) return { type: "text", raw: marks, text: marks };
  const inner = lexer.inlineTokens(raw.slice(marks.length, -marks.length));
  return TYPES[marks].reduce((tokens, type) => [{ type, raw, tokens }], inner)[0];
}

/** Returns 0 if the marks at `start` open no emphasis. */
function lengthOfEmphasis(marks, masked, start) {
  const { opens, closes } = marks.length === 1 ? SINGLE : SEVERAL;
  if (!TYPES[marks] || !matchesAt(opens, masked, start)) return 0;
  const initials = masked.slice(start).match(INITIALS);
  if (initials) return initials[0].length;
  const runs = new RegExp(`[${marks[0]}]+`, "g");
  runs.lastIndex = start + marks.length;
  for (let run; (run = runs.exec(masked)); ) {
    // A run of three may close two kinds at once, as in `**very *much***`.
    const fits = run[0] === marks || run[0] === "***";
    const lastMark = runs.lastIndex - 1;
    const isAfterSpace = /\s/.test(masked[run.index - 1]);
    if (fits && !isAfterSpace && matchesAt(closes, masked, marks.length === 1 ? lastMark : run.index)) {
      return runs.lastIndex - start;
    }
    // In `*args is *not* copied`, the closing mark belongs to the nearer opening one.
    if (run[0] === marks && matchesAt(opens, masked, run.index)) break;
  }
  return 0;
}

function matchesAt(expression, text, position) {
  expression.lastIndex = position;
  return expression.test(text);
}
