"""This module makes Jinja read and run a template as Hugging Face's engine would.

The parser has that engine's precedence. The rewriter then turns every variable, operator and output into a call of
one of `HOOKS`, which have that engine's meaning and count towards the limits. It refuses all other syntax.
"""

from collections.abc import Callable
from typing import Any

from jinja2 import TemplateSyntaxError, nodes
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from opgauge.expressions import values
from opgauge.expressions.filters import FILTERS, TESTS, apply_filter, member, sliced
from opgauge.expressions.scopes import Scopes

# The one variable that a rewritten template is rendered with.
SCOPES = "opgauge_scopes"
_OWN = (Scopes.load, Scopes.store, Scopes.store_member, Scopes.enter, Scopes.leave, Scopes.each)
_OTHERS = (values.binary, values.negation, values.signed, values.printed, apply_filter, member, sliced)
# They are Jinja filters, under names that a template cannot spell.
HOOKS: dict[str, Callable[..., Any]] = {f"${hook.__name__}": hook for hook in (*_OWN, *_OTHERS)}

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "lteq": "<=", "gt": ">", "gteq": ">=", "in": "in", "notin": "not in"}
_SUMS = {"add": nodes.Add, "sub": nodes.Sub}
_UNCHANGED = (
    *(nodes.Template, nodes.If, nodes.Break, nodes.Continue),
    *(nodes.And, nodes.Or, nodes.CondExpr, nodes.Call, nodes.Keyword, nodes.List, nodes.Dict, nodes.Pair),
)


class DialectParser(Parser):
    """A parser for which `~` binds as `+` does, and a test takes no argument."""

    def parse_math1(self) -> nodes.Expr:
        left = self.parse_math2()
        while self.stream.current.type in (*_SUMS, "tilde"):
            token, right = next(self.stream), self.parse_math2()
            left = _SUMS[token.type](left, right) if token.type in _SUMS else nodes.Concat([left, right])
            left.lineno = token.lineno
        return left

    def parse_test(self, node: nodes.Expr) -> nodes.Expr:
        line, is_negated = next(self.stream).lineno, self.stream.skip_if("name:not")
        test = nodes.Test(node, self.stream.expect("name").value, [], [], None, None, lineno=line)
        return nodes.Not(test, lineno=line) if is_negated else test


def _hook(function: Callable[..., Any], *operands: Any) -> nodes.Filter:
    given = [each if isinstance(each, nodes.Node) else nodes.Const(each) for each in operands]
    first, *others = [nodes.Name(SCOPES, "load"), *given] if function in _OWN else given
    return nodes.Filter(first, f"${function.__name__}", others, [], None, None)


def _do(function: Callable[..., Any], *operands: Any) -> nodes.ExprStmt:
    return nodes.ExprStmt(_hook(function, *operands))


def _refuse(node: nodes.Node, what: str) -> TemplateSyntaxError:
    return TemplateSyntaxError(f"Hugging Face's loader has no {what}", node.lineno or 1)


def _target(node: nodes.Node) -> str | tuple[str, ...]:
    if isinstance(node, nodes.Name):
        return node.name
    if isinstance(node, nodes.Tuple) and all(isinstance(item, nodes.Name) for item in node.items):
        return tuple(item.name for item in node.find_all(nodes.Name))
    raise _refuse(node, "such assignment")


class Rewriter(NodeTransformer):
    """Rewrites a parsed template or expression."""

    def visit(self, node: nodes.Node, *_: Any, **__: Any) -> Any:
        line, rewritten = node.lineno, self._expression(node) if isinstance(node, nodes.Expr) else self._statement(node)
        for each in rewritten if isinstance(rewritten, list) else [rewritten]:
            each.lineno = line
        return rewritten

    def _all(self, body: list[nodes.Node]) -> list[nodes.Node]:
        return [each for node in body for each in self.visit_list(node)]

    def _unchanged(self, node: nodes.Node) -> nodes.Node:
        if not isinstance(node, _UNCHANGED):
            raise _refuse(node, f"`{type(node).__name__.lower()}`")
        return self.generic_visit(node)

    def _expression(self, node: nodes.Expr) -> nodes.Node:
        visit = self.visit
        match node:
            case nodes.Const(value=value):
                return nodes.Const(values.whole(value) if type(value) is int else value)
            case nodes.TemplateData(data=data):
                return nodes.Const(data)
            case nodes.Name(name=name):
                return _hook(Scopes.load, name)
            case nodes.Tuple(items=items):
                return nodes.List(list(map(visit, items)))
            case nodes.Not(node=operand):
                return _hook(values.negation, visit(operand))
            case nodes.Neg(node=operand) | nodes.Pos(node=operand):
                return _hook(values.signed, visit(operand), -1 if isinstance(node, nodes.Neg) else 1)
            case nodes.BinExpr(left=left, right=right) if not isinstance(node, nodes.And | nodes.Or):
                return _hook(values.binary, visit(left), node.operator, visit(right))
            case nodes.Concat(nodes=[left, right]):
                return _hook(values.binary, visit(left), "~", visit(right))
            case nodes.Compare(expr=first, ops=operands):
                # `a < b == c` is `(a < b) == c`, and not a chain.
                result: nodes.Node = visit(first)
                for link in operands:
                    result = _hook(values.binary, result, _COMPARISONS[link.op], visit(link.expr))
                return result
            case nodes.Getitem(node=owner, arg=nodes.Slice(start=start, stop=stop, step=step)):
                return _hook(sliced, visit(owner), *(each and visit(each) for each in (start, stop, step)))
            case nodes.Getitem(node=owner, arg=key):
                return _hook(member, visit(owner), visit(key))
            case nodes.Getattr(node=owner, attr=name):
                return _hook(member, visit(owner), name)
            case nodes.Filter(name=name):
                if name not in FILTERS:
                    raise _refuse(node, f"filter `{name}`")
                self.generic_visit(node)
                node.name, node.args = f"${apply_filter.__name__}", [nodes.Const(name), *node.args]
                return node
            case nodes.Test(name=name):
                if name not in TESTS:
                    raise _refuse(node, f"test `{name}`")
                return self.generic_visit(node)
        return self._unchanged(node)

    def _statement(self, node: nodes.Node) -> nodes.Node | list[nodes.Node]:
        visit = self.visit
        match node:
            case nodes.Output(nodes=parts):
                return nodes.Output([_hook(values.printed, visit(part)).set_lineno(part.lineno) for part in parts])
            case nodes.Assign(target=target, node=value):
                return self._assignment(target, visit(value))
            case nodes.AssignBlock(target=target, filter=None, body=body):
                block = nodes.AssignBlock(nodes.Name("block", "store"), None, self._all(body))
                return [block, self._assignment(target, nodes.Name("block", "load"))]
            case nodes.FilterBlock(body=body, filter=applied):
                return nodes.FilterBlock(self._all(body), visit(applied))
            case nodes.For(recursive=False):
                return [_do(Scopes.enter), *self._loop(node), _do(Scopes.leave)]
            case nodes.Macro(name=name):
                self._give_scope(node)
                # Jinja's own name for it must not hide a parameter's.
                node.name = f"macro_{name}"
                return [node, _do(Scopes.store, name, nodes.Name(node.name, "load"))]
            case nodes.CallBlock(call=call):
                node.call = visit(call)
                self._give_scope(node)
                return node
        return self._unchanged(node)

    def _assignment(self, target: nodes.Node, value: nodes.Node) -> nodes.Node:
        if isinstance(target, nodes.NSRef):
            return _do(Scopes.store_member, target.name, target.attr, value)
        return _do(Scopes.store, _target(target), value)

    def _loop(self, loop: nodes.For) -> list[nodes.Node]:
        def over(items: nodes.Node, body: list[nodes.Node], otherwise: list[nodes.Node]) -> nodes.For:
            each = _hook(Scopes.each, _target(loop.target), items)
            return nodes.For(nodes.Name("item", "store"), each, body, otherwise, None, False)

        items, body, otherwise = self.visit(loop.iter), self._all(loop.body), self._all(loop.else_)
        if loop.test is None:
            return [over(items, body, otherwise)]
        # The items are chosen first, since `loop.last` must know of them.
        kept = _hook(Scopes.load, "$kept")
        keep = _do(Scopes.store, "$kept", _hook(values.binary, kept, "+", nodes.List([nodes.Name("item", "load")])))
        choose = over(items, [nodes.If(self.visit(loop.test), [keep], [], [])], [])
        return [_do(Scopes.store, "$kept", nodes.List([])), choose, over(kept, body, otherwise)]

    def _give_scope(self, macro: nodes.Macro | nodes.CallBlock) -> None:
        """Moves the parameters into a scope of ours. A default is evaluated there, so that it can use earlier ones."""
        names = [each.name for each in macro.args]
        if SCOPES in names:
            raise _refuse(macro, f"parameter `{SCOPES}`")
        used = {each.name for each in macro.find_all(nodes.Name)}
        special = [name for name in ("caller", "varargs", "kwargs") if name in used and name not in names]
        start: list[nodes.Node] = [_do(Scopes.enter)]
        for name in [*names, *special]:
            given = nodes.Name(name, "load")
            start.append(_do(Scopes.store, name, _hook(apply_filter, given, "list") if name == "varargs" else given))
        for name, default in zip(names[len(names) - len(macro.defaults) :], macro.defaults, strict=True):
            is_left_out = nodes.Compare(nodes.Name(name, "load"), [nodes.Operand("eq", nodes.Const(...))])
            start.append(nodes.If(is_left_out, [_do(Scopes.store, name, self.visit(default))], [], []))
        macro.defaults = [nodes.Const(...) for _ in macro.defaults]
        macro.body = [*start, *self._all(macro.body), _do(Scopes.leave)]
