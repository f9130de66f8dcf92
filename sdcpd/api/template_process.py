"""Renders one chat template, in a process of its own so that its time and memory can be limited.

Each line of input is JSON: first the template and its time limit, then variables. Each of those is
answered by a line with [the text, null] or [null, what went wrong]. It exits when its input closes.
"""

import contextlib
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY_BYTES = 1 << 30
MAX_CHARACTERS = 32 << 20


class _GenerationBlock(Extension):
    """Marks the assistant's text for training; here it only has to render its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: object) -> NoReturn:
    raise TemplateError(str(message))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def main() -> None:
    with contextlib.suppress(ValueError, OSError):  # macOS refuses this limit
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_refuse, strftime_now=lambda f: datetime.now().strftime(f)
    )
    source, time_limit_s = json.loads(sys.stdin.readline() or '["", 0]')
    template = None
    for line in sys.stdin:
        # Its signal ends the process, even inside a call that never returns to Python.
        signal.setitimer(signal.ITIMER_PROF, time_limit_s)
        try:
            template = template or sandbox.from_string(source)
            text = template.render(json.loads(line))
            if len(text) > MAX_CHARACTERS:
                raise MemoryError
            answer = json.dumps([text, None])
        except MemoryError:
            answer = json.dumps([None, "it builds a value that is too large"])
        except Exception as error:  # a template can raise anything
            answer = json.dumps([None, str(error)[:500]])
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(answer, flush=True)


if __name__ == "__main__":
    main()
