"""Jinja's sandbox, made to take what llama-server's own template engine takes.

Many templates in GGUF files were tried on that engine alone, and others fail in Jinja only on an
unusual tool or message. Where Jinja would raise an error, this gives what that engine gives.
"""

import functools
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from typing import Any

from jinja2 import ChainableUndefined, Undefined, UndefinedError, nodes
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

# Jinja's versions of these give generators, which have no length, no last item and no sum.
_LIST_FILTERS = (
    "items",
    "map",
    "reject",
    "rejectattr",
    "reverse",
    "select",
    "selectattr",
    "unique",
)
# That engine has one table for filters and methods, so each may be written as the other.
_METHODS = (
    *("strip", "lstrip", "rstrip", "startswith", "endswith", "split", "rsplit"),
    *("get", "keys", "values", "append", "pop"),
)
_VALUES = (Undefined, type(None), str, int, float, list, dict)
# The name is one that no template can spell.
_SET_MEMBER = "set member"


class _Missing(ChainableUndefined):
    """An undefined value. Its members are undefined too, and remember their names."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Missing(self._undefined_message, self, name, self._undefined_exception)


class LenientSandbox(SandboxedEnvironment):
    """Not the immutable sandbox, since real templates append to lists and pop from them."""

    intercepted_binops = frozenset({"+"})

    def __init__(self, **options: Any) -> None:
        super().__init__(undefined=_Missing, **options)
        self.filters |= {name: _giving_a_list(self.filters[name]) for name in _LIST_FILTERS}
        self.filters |= {name: functools.partial(_call_method, name) for name in _METHODS}
        self.filters["strip"] = self.filters["trim"]
        # Jinja's own would escape, as HTML, whatever text is joined to its result.
        self.filters["safe"] = str
        self.filters[_SET_MEMBER] = _set_member

    def leniently_parsed(self, source: str) -> nodes.Template:
        tree: nodes.Template = _Rewriter().visit(self.parse(source))
        tree.set_environment(self)
        return tree

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str) or isinstance(right, str):
            return "".join("" if each is None else str(each) for each in (left, right))
        return left + right

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if isinstance(function, Undefined) and function._undefined_exception is UndefinedError:
            owner, name = function._undefined_obj, str(function._undefined_name)
            if isinstance(owner, _VALUES) and name in self.filters:
                return self.call_filter(name, owner, arguments, options, context)
        return _as_list(super().call(context, function, *arguments, **options))


class _Rewriter(NodeTransformer):
    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        """Lets `set a.b = c` change a plain object, and not only a namespace."""
        if not isinstance(node.target, nodes.NSRef):
            return node
        owner, arguments = nodes.Name(node.target.name, "load"), [nodes.Const(node.target.attr)]
        setting = nodes.Filter(owner, _SET_MEMBER, [*arguments, node.node], [], None, None)
        return nodes.ExprStmt(setting).set_lineno(node.lineno)

    def visit_Macro(self, node: nodes.Macro) -> nodes.Node:
        """Lets a macro be given too many arguments, as Jinja does if it mentions `varargs`."""
        self.generic_visit(node)
        node.body.append(nodes.ExprStmt(nodes.Name("varargs", "load")).set_lineno(node.lineno))
        return node


def _set_member(owner: Any, name: str, value: Any) -> None:
    owner[name] = value


def _call_method(name: str, owner: Any, *arguments: Any) -> Any:
    if not isinstance(owner, str | list | dict):
        raise TypeError(f"`{name}` takes a string, a list or an object")
    return _as_list(getattr(owner, name)(*arguments))


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator | KeysView | ValuesView | ItemsView) else value


def _giving_a_list(function: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja hands some filters its context or environment before their input.
    position = 1 if hasattr(function, "jinja_pass_arg") else 0

    @functools.wraps(function)
    def listed(*arguments: Any, **options: Any) -> Any:
        return [] if arguments[position] is None else _as_list(function(*arguments, **options))

    return listed
