"""Runs a model's chat template. It is code from a stranger, so it runs sandboxed and bounded."""

import json
import sys
import time
from collections.abc import Sequence, Sized
from datetime import datetime
from types import FrameType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sdcpd.api.errors import ApiError
from sdcpd.api.request import ChatMessage

TIME_LIMIT_S = 5.0
MAX_CHARACTERS = 32 << 20


class _GenerationBlock(Extension):
    """Marks the assistant's text for training; here it only has to render its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    # One of these can take all memory in a single step, which the time limit would never see.
    intercepted_binops = frozenset(("*", "**", "+"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        a, b = (len(x) if isinstance(x, Sized) else x for x in (left, right))
        is_numeric = not isinstance(left, Sized) and not isinstance(right, Sized)
        if operator == "**":
            too_large = abs(b) > 64 or abs(a) > 1 << 64
        elif operator == "*":
            too_large = abs(a * b) > (1 << 128 if is_numeric else MAX_CHARACTERS)
        else:
            too_large = isinstance(left, Sized) and isinstance(b, int) and a + b > MAX_CHARACTERS
        if too_large:
            _refuse("it builds a value that is too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: object) -> NoReturn:
    raise TemplateError(str(message))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """A missing or broken template fails chat requests only; completions still work."""

    def __init__(self, source: str | None, bos: str, eos: str) -> None:
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(
            raise_exception=_refuse,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
            bos_token=bos,
            eos_token=eos,
        )
        self._fault = "has no chat template"
        self._template = None
        try:
            self._template = sandbox.from_string(source) if source else None
        except (TemplateError, RecursionError) as error:
            self._fault = f"has a chat template that cannot be read ({error})"

    def render(self, messages: Sequence[ChatMessage], time_limit_s: float = TIME_LIMIT_S) -> str:
        if self._template is None:
            raise ApiError(f"This model {self._fault}. Use /v1/completions.", "messages")
        deadline = time.thread_time() + time_limit_s

        def check_time(frame: FrameType, event: str, argument: object) -> Any:
            if time.thread_time() > deadline:
                _refuse(f"it ran for more than {time_limit_s:g} seconds")
            return check_time if frame.f_code.co_filename == "<template>" else None

        turns = [{"role": message.role, "content": message.content} for message in messages]
        parts, length = [], 0
        outer_trace = sys.gettrace()
        sys.settrace(check_time)
        try:
            for part in self._template.generate(messages=turns, add_generation_prompt=True):
                parts.append(part)
                if (length := length + len(part)) > MAX_CHARACTERS:
                    _refuse("its output is too large")
        except Exception as error:  # a template can raise anything
            raise ApiError(f"The model's chat template failed: {error}", "messages") from None
        finally:
            sys.settrace(outer_trace)
        return "".join(parts)
