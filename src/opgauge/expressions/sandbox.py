"""This module evaluates a package's expressions and renders its templates, in Jinja's sandbox and within `limits`."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.sandbox import SandboxedEnvironment

from opgauge.expressions.dialect import HOOKS, SCOPES, DialectParser, Rewriter
from opgauge.expressions.filters import TESTS
from opgauge.expressions.functions import FUNCTIONS, integer_range
from opgauge.expressions.limits import PastLimit, limited
from opgauge.expressions.scopes import Namespace, Scopes
from opgauge.expressions.values import plain, printed

MAX_EXPRESSION_CHARACTERS = 20_000
MAX_TEMPLATE_CHARACTERS = 500_000
_RESULT = "result"


class Malformed(ValueError):
    """The error for an expression or a template that no values could make right, such as one with a syntax error."""


def _raise_exception(message: Any) -> NoReturn:
    raise ValueError(printed(message))


_TEMPLATE_FUNCTIONS = {"range": integer_range, "namespace": Namespace, "raise_exception": _raise_exception}
_SANDBOX = SandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"], optimized=False
)
_SANDBOX.globals, _SANDBOX.filters, _SANDBOX.tests = {}, dict(HOOKS), dict(TESTS)


def value_of(expression: Any, names: Mapping[str, Any]) -> Any:
    """The value of an expression, or of JSON data in which every string is one. Raises ValueError, with the cause."""
    if isinstance(expression, list):
        return [value_of(item, names) for item in expression]
    if isinstance(expression, dict):
        return {key: value_of(item, names) for key, item in expression.items()}
    with _evaluating():
        if not isinstance(expression, str):
            return plain(expression)
        template, needed = _compiled_expression(expression)
        # A name must exist even in a branch that is not taken.
        if unknown := [name for name in needed if name not in names and name not in FUNCTIONS]:
            raise Malformed(f"`{unknown[0]}` is not defined")
        context = template.new_context({SCOPES: Scopes(names, FUNCTIONS)}, shared=True)
        "".join(template.root_render_func(context))
        return plain(context.vars[_RESULT])


def render(source: str, names: Mapping[str, Any]) -> str:
    """The text that a template gives. Raises ValueError, with the cause and the line."""
    with _evaluating(has_lines=True):
        return _compiled_template(source).render({SCOPES: Scopes(names, FUNCTIONS, _TEMPLATE_FUNCTIONS)})


@contextmanager
def _evaluating(*, has_lines: bool = False) -> Iterator[None]:
    try:
        with limited():
            yield
    except (RecursionError, SyntaxError, MemoryError):
        raise PastLimit("it is nested too deeply") from None
    except TemplateSyntaxError as error:
        raise Malformed(f"line {error.lineno}: {error.message}" if has_lines else str(error.message)) from None
    except (TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == "<template>" and has_lines]
        kind = type(error) if isinstance(error, PastLimit | Malformed) else ValueError
        raise kind((f"line {lines[-1]}: " if lines else "") + str(error)[:500]) from None


def _check_length(text: str, limit: int) -> None:
    if len(text) > limit:
        raise PastLimit(f"it has {len(text):,} characters; the limit is {limit:,}")


def _compiled(tree: nodes.Template) -> Template:
    # Nodes that the rewriter made take the line of the node that they stand in for.
    waiting: list[nodes.Node] = [tree]
    while waiting:
        for child in (parent := waiting.pop()).iter_child_nodes():
            child.lineno = child.lineno or parent.lineno
            waiting.append(child)
    tree.set_environment(_SANDBOX)
    return _SANDBOX.from_string(tree)


@lru_cache(maxsize=8192)
def _compiled_expression(text: str) -> tuple[Template, tuple[str, ...]]:
    """With the names that it needs. One that it only tests for being defined is not among them."""
    _check_length(text, MAX_EXPRESSION_CHARACTERS)
    parser = DialectParser(_SANDBOX, text, state="variable")
    tree = nodes.Assign(nodes.Name(_RESULT, "store"), parser.parse_expression())
    if not parser.stream.eos:
        raise Malformed(f"unexpected {parser.stream.current.value!r} after the expression")
    probed = {id(test.node) for test in tree.find_all(nodes.Test) if test.name in ("defined", "undefined")}
    needed = tuple(name.name for name in tree.find_all(nodes.Name) if name.ctx == "load" and id(name) not in probed)
    tree.node = Rewriter().visit(tree.node)
    return _compiled(nodes.Template([tree], lineno=1)), needed


@lru_cache(maxsize=256)
def _compiled_template(source: str) -> Template:
    _check_length(source, MAX_TEMPLATE_CHARACTERS)
    return _compiled(Rewriter().visit(DialectParser(_SANDBOX, source).parse()))
