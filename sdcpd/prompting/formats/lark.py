"""Writes grammars in llguidance's Lark syntax, out of marks, free text and JSON.

Three habits of llguidance shape these rules. Its lexer takes the longest match and never goes back,
unless a rule is lazy. Where a rule names a token by its id, that reading of the token wins over
reading it as text. And of several sets of ids that hold a token, it follows only one, so sets that
can come at the same place must be equal or have nothing in common.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import groupby

from sdcpd.prompting.formats.stream import MAX_LEADING_SPACE
from sdcpd.prompting.marks import split_at_tokens
from sdcpd.prompting.request import write_json
from sdcpd.protocol.logit_processor import CompileGrammar, GrammarFailed

ANY_TEXT = "/(?s:.*)/"
_LINE = r"/[^\n]*/"
SPACE = rf"/[ \t\n\r]{{0,{MAX_LEADING_SPACE}}}/"
LINE_BREAKS = rf"/\n{{0,{MAX_LEADING_SPACE}}}/"
# Where the mark that ends a thought is not a token, its budget can only be counted in characters.
CHARACTERS_PER_TOKEN = 4


def literal(text: str) -> str:
    return write_json(text) if text else ""


def one_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


def times(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def _id_ranges(tokens: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(tokens)), lambda pair: pair[1] - pair[0])
    spans = ([token for _, token in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" for span in spans)


class LarkWriter:
    """Collects the rules of one grammar. Its methods return expressions for use in other rules."""

    def __init__(
        self,
        mark_tokens: Mapping[str, int],
        control_tokens: Collection[int],
        end_tokens: Collection[int],
        compile_grammar: CompileGrammar,
    ) -> None:
        self._mark_tokens = mark_tokens
        self._end_tokens = frozenset(end_tokens)
        self._silent_tokens = frozenset(control_tokens) - self._end_tokens
        self._compile = compile_grammar
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._num_names = 0
        # What schemas have asked for that the rules written so far do not enforce.
        self.omissions: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def new_name(self) -> str:
        self._num_names += 1
        return f"r{self._num_names}"

    def add(self, *rules: str) -> None:
        self._rules += rules

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self.new_name().upper() if kind == "terminal" else self.new_name()
            self._names[kind, body] = name
            self.add(f"{name}{'[lazy]' if kind == 'lazy' else ''}: {body}")
        return self._names[kind, body]

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("terminal", body)

    def is_valid_terminal(self, body: str) -> bool:
        try:
            self._compile(f"start: TRIAL\nTRIAL: {body}").allowed()
        except GrammarFailed:
            return False
        return True

    def _spell(self, parts: list[str]) -> str:
        return " ".join(
            f"<[{self._mark_tokens[part]}]>" if index % 2 else literal(part)
            for index, part in enumerate(parts)
        )

    def mark(self, mark: str) -> str:
        """Returns an expression for exactly `mark`, with its special tokens as tokens."""
        return self._spell(split_at_tokens(mark, self._mark_tokens))

    def text_then(self, text: str, mark: str) -> str:
        """Returns an expression for text that fits the terminal `text`, and the first `mark`."""
        lead, *rest = split_at_tokens(mark, self._mark_tokens)
        if text == ANY_TEXT and not rest and mark.rfind("\n") == 0:
            # Said line by line, this lets llguidance allow most tokens without trying each one.
            other_line = f"{_LINE} & ~({literal(mark[1:])} {ANY_TEXT})"
            return self.terminal(f'{_LINE} ("\\n" ({other_line}))* {literal(mark)}')
        if text not in (ANY_TEXT, SPACE):
            # Where the text may not end yet, the mark would pass for a part of it.
            start = literal(lead + "".join(rest[:1]))
            text = self.terminal(f"({text}) & ~({ANY_TEXT} {start} {ANY_TEXT})")
        if rest:
            return f"{self.terminal(f'{text} {literal(lead)}')} {self._spell(['', *rest])}"
        return self._named("lazy", f"{text} {literal(mark)}")

    def _first_tokens(self, marks: Iterable[str]) -> set[int]:
        split = (split_at_tokens(mark, self._mark_tokens) for mark in marks)
        return {self._mark_tokens[parts[1]] for parts in split if len(parts) > 1}

    def _silent_choices(self) -> list[str]:
        """Returns a rule for the control tokens that mean nothing in this format, if any."""
        tokens = self._silent_tokens - set(self._mark_tokens.values())
        return [self.rule(f"<[{_id_ranges(tokens)}]>")] if tokens else []

    def opening(self, mark: str) -> str:
        """Returns an expression for what `OutputStream.skip_opening` reads."""
        silent = [f"{choice}?" for choice in self._silent_choices()]
        return " ".join([*silent, self.text_then(SPACE, mark.lstrip())])

    def free_text(self, reserved: Iterable[str], then: str = "") -> str:
        """Returns an expression for any text, and then the mark `then` if there is one.

        Of all tokens, only the control tokens that begin the `reserved` marks are left out.
        """
        idle = set(self._mark_tokens.values()) - self._first_tokens([*reserved, then])
        choices = [f"<[{token}]>" for token in sorted(idle & self._silent_tokens)]
        choices += self._silent_choices()
        text = self.terminal(ANY_TEXT)
        before = self.rule(f"({text} {one_of(choices)})*") if choices else ""
        return f"{before} {self.text_then(ANY_TEXT, then) if then else text}"

    def thought(self, closer: str, budget: int | None) -> str:
        """Returns an expression for free text of at most `budget` tokens, and then `closer`."""
        if budget is None:
            return self.free_text([], then=closer)
        if budget == 0:
            return self.text_then(SPACE, closer)
        lead, *rest = split_at_tokens(closer, self._mark_tokens)
        if lead or not rest:
            return self.text_then(f"/(?s:.){times(0, CHARACTERS_PER_TOKEN * budget)}/", closer)
        others = self.rule(f"<[^{_id_ranges(self._end_tokens | self._first_tokens([closer]))}]>")
        return f"{others}{times(0, budget)} {self.mark(closer)}"
