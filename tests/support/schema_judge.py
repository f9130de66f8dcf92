"""Says which JSON texts the real grammar for a schema permits."""

import json
import string

import numpy as np

from sdcpd.engine.text.grammar import Grammars
from sdcpd.engine.text.tokenizer import Tokenizer
from sdcpd.prompting.request import Tool
from sdcpd.prompting.schemas.enforcing import answer_rule, arguments_of


class Judge:
    def __init__(self, path):
        self.tokenizer = Tokenizer(path)
        self.ascii = set(self.tokenizer.encode(string.digits + ' "[]{},:abcdnultrefs', False))
        self.compile = Grammars(lambda: self.tokenizer).compile

    def arguments(self, schema, is_strict=False):
        arguments = arguments_of(Tool("f", "", schema, is_strict), self.compile)
        return "\n".join(["start: arguments", *arguments.json_rules("arguments")])

    def answer(self, schema, is_strict=True):
        return f"start: {answer_rule(schema, self.compile, is_strict)}"

    def accepts(self, grammar, value):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        matcher = self.compile(grammar)
        for token in self.tokenizer.encode(text, False):
            if not matcher.allowed()[token]:
                return False
            matcher.advance(token)
        return bool(matcher.allowed()[self.tokenizer.eos])

    def sample(self, grammar, randomness):
        """Returns a random text of the grammar, or None if it grew long. A dead end raises."""
        matcher, tokens = self.compile(grammar), []
        closers = self.tokenizer.encode('"]},', False)
        for _ in range(150):
            allowed = np.flatnonzero(matcher.allowed()).tolist()
            if self.tokenizer.eos in allowed:
                return self.tokenizer.decode(tokens)
            allowed = [token for token in allowed if token in self.ascii] or allowed
            closing = [token for token in closers if token in allowed]
            pool = closing if closing and randomness.random() < 0.7 else allowed
            tokens.append(randomness.choice(pool))
            matcher.advance(tokens[-1])
        return None
