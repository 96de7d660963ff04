"""A mutation is one small change to a function's syntax tree. This module finds every mutation of a function.

It leaves alone what cannot change an answer: annotations, guards that only decline, and tuning. It also leaves alone
whatever could make a loop endless or enormous: a `while` loop is not touched, and a range's ends only move by one.
"""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

KINDS = ("mask", "bound", "stride", "cast", "argument", "term", "statement", "operator", "constant", "other")

# Calls that only decline or choose a block's size, and keywords that only place or tune the work.
UNTOUCHED_CALLS = frozenset({"decline_if", "require_float32_sums", "block_size", "multiprocessors"})
_UNTOUCHED_KEYWORDS = frozenset({"device", "warps", "tile", "per_thread", "strict", "memory_format"})
# On the host, variables of these names choose among tilings that all give the same answer.
_TUNING = frozenset(
    {"block", "down", "enough_tiles", "height", "least_height", "per_thread", "tile_height", "tile_width", "transposed"}
)

_RANGES = ("range", "static_range")
_NEIGHBOURS = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">"}
_OPPOSITES = {ast.Eq: "!=", ast.NotEq: "=="}
_OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.Mult: "+", ast.Div: "*", ast.FloorDiv: "%", ast.Mod: "//"}
_PAIRS = [("min", "max"), ("amin", "amax"), ("minimum", "maximum"), ("exp", "exp2"), ("log", "log2"), ("sum", "mean")]
_SWAPPED = {old: new for pair in _PAIRS for old, new in (pair, pair[::-1])} | {"isnan": "isinf", "all": "any"}
_NARROWER = {"float64": "float32", "float32": "float16", "int64": "int32", "double": "float", "long": "int"}
# Methods and functions that can be left out, since they give something like their first operand.
_DROPPED_METHODS = {
    **dict.fromkeys(["to", "float", "double", "long"], "cast"),
    **dict.fromkeys(["abs", "clamp_min", "clone", "copysign", "flip", "nan_to_num", "square", "sqrt"], "term"),
    "contiguous": "stride",
    "masked_fill": "mask",
}
_DROPPED_FUNCTIONS = dict.fromkeys(["wide", "floating", "rounded", "summands", "int"], "cast") | {"dense": "stride"}

# A change is its kind, the node that it replaces, and the text that takes the node's place.
_Change = tuple[str, Any, str]
text = ast.unparse


@dataclass(frozen=True)
class Mutation:
    """A mutation replaces the bytes from `start` to `end` of a file. `before` and `after` show it in one line."""

    kind: str
    start: int
    end: int
    replacement: str
    line: int
    before: str
    after: str

    def applied_to(self, source: str) -> str:
        raw = source.encode()
        return raw[: self.start].decode() + self.replacement + raw[self.end :].decode()


def mutations_of(source: str, function: ast.FunctionDef) -> Iterator[Mutation]:
    """Yields the mutations of a function's body. `function` is a node of the tree of `source`."""
    is_on_host = not any("jit" in text(each) for each in function.decorator_list)
    for statement, changes in _in_statements(function.body, _names(function.args), is_on_host):
        seen = set()
        for kind, node, new in changes:
            start, end = _span(source, node)
            # Later functions keep their line numbers, which are a part of the keys in Triton's cache.
            padding = "\n" * (node.end_lineno - node.lineno)
            replacement = new + padding if isinstance(node, ast.stmt) else f"({new}{padding})"
            first, last = _span(source, statement)
            raw = source.encode()
            changed = raw[first:start].decode() + replacement + raw[end:last].decode()
            before, after = _one_line(text(statement)), _one_line(text(_parsed(changed, statement)))
            if after != before and after not in seen:
                seen.add(after)
                yield Mutation(kind, start, end, replacement, node.lineno, before, after)


def argument_mutations(source: str, function: ast.FunctionDef, recorded: Mapping[str, ast.expr]) -> Iterator[Mutation]:
    """Yields mutations that ignore one argument, or one tensor's strides. `recorded` has a case's arguments."""
    parameters, defaults = function.args.args, function.args.defaults
    fallbacks = {each.arg: value for each, value in zip(parameters[::-1], defaults[::-1], strict=False)}
    first = function.body[ast.get_docstring(function) is not None]
    start, _ = _span(source, first)
    for name in sorted(_names(function.args) & _names(*function.body)):
        values = [each[name] for each in (recorded, fallbacks) if name in each]
        lines = {f"{name} = {text(value)}": "argument" for value in values if _is_literal(value)}
        if any(isinstance(value, ast.Call) for value in values):
            contiguous = f"{name}.as_strided({name}.shape, {_contiguous_strides(name)})"
            # Past the end of its memory `as_strided` would raise, which is an easier kill than a real kernel gives.
            room = f"{name}.untyped_storage().nbytes() - {name}.storage_offset() * {name}.itemsize"
            fits = f"hasattr({name}, 'stride') and {name}.nbytes <= {room}"
            lines[f"{name} = {contiguous} if {fits} else {name}"] = "stride"
        for line, kind in lines.items():
            shown = line if kind == "argument" else f"{name} is read as if it were contiguous"
            yield Mutation(kind, start, start, f"{line}\n{' ' * first.col_offset}", first.lineno, "", shown)


def _in_statements(
    statements: list[ast.stmt], bound: set[str], is_on_host: bool
) -> Iterator[tuple[Any, Iterator[_Change]]]:
    """Yields each statement, or each part of a block's header, with its changes. `bound` gathers the names so far."""
    for statement in statements:
        if _is_untouched(statement, is_on_host):
            bound |= _assigned(statement)
            continue
        if _can_be_dropped(statement, bound):
            yield statement, iter([("statement", statement, "pass")])
        match statement:
            case ast.FunctionDef():
                yield from _in_statements(statement.body, _names(statement.args), is_on_host)
            case ast.For():
                yield statement.iter, _in_range(statement.iter)
                bound |= _names(statement.target)
                yield from _in_statements(statement.body, bound, is_on_host)
            case ast.If():
                yield statement.test, _in_expression(statement.test)
                yield from _in_statements(statement.body + statement.orelse, bound, is_on_host)
            case ast.Match():
                for case in statement.cases:
                    if case.guard:
                        yield case.guard, _in_expression(case.guard)
                    yield from _in_statements(case.body, bound, is_on_host)
            case ast.AnnAssign(value=ast.expr() as value):
                yield statement, _in_expression(value)
            case ast.Assign() | ast.AugAssign() | ast.Expr() | ast.Return():
                yield statement, _in_expression(statement)
        bound |= _assigned(statement)


def _is_untouched(statement: ast.stmt, is_on_host: bool) -> bool:
    match statement:
        case ast.Raise() | ast.While() | ast.Expr(value=ast.Constant()):
            return True
        case ast.Expr(value=ast.Call() as call):
            return _called(call) in UNTOUCHED_CALLS
        case ast.If():
            return all(_is_untouched(each, is_on_host) for each in statement.body + statement.orelse)
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name)):
            return is_on_host and name in _TUNING
    return False


def _can_be_dropped(statement: ast.stmt, bound: set[str]) -> bool:
    """A statement that gives a name its first value stays, since a NameError would measure nothing."""
    return isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr | ast.If) and _assigned(statement) <= bound


def _in_range(call: ast.expr) -> Iterator[_Change]:
    if isinstance(call, ast.Call) and _called(call) in _RANGES:
        for end in call.args[:2]:
            yield from _off_by_one("bound", end)


def _in_expression(node: ast.AST) -> Iterator[_Change]:
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Call() if _called(node) in UNTOUCHED_CALLS:
            return
        case ast.Call() if _called(node) in _RANGES:
            yield from _in_range(node)
            return
        case ast.keyword(arg=name) if name in _UNTOUCHED_KEYWORDS:
            return
        case ast.keyword(arg="other", value=value):
            yield "other", value, "1" if text(value) == "0" else "1.0" if text(value) == "0.0" else "0"
            return
        case ast.IfExp(test=ast.Attribute(attr="is_cuda")):
            # A mutant is judged on one device, where one of these branches never runs.
            return
        case ast.BinOp(left=ast.Constant(value=int()), op=ast.Pow()):
            return
        case ast.Call(args=[ast.BinOp() as quotient]) if _called(node) == "ceil":
            yield "bound", node, f"math.floor({text(quotient)})"
            return
        case ast.Slice():
            for end in filter(None, (node.lower, node.upper)):
                yield from _off_by_one("bound", end)
        case ast.Call():
            yield from _of_call(node)
        case ast.BinOp():
            yield from _of_arithmetic(node)
        case ast.expr():
            yield from _of_the_rest(node)
    for child in children:
        yield from _in_expression(child)


def _of_call(call: ast.Call) -> Iterator[_Change]:
    name, operands = _called(call), [text(each) for each in call.args]
    owner = f"({text(call.func.value)})" if isinstance(call.func, ast.Attribute) else None
    is_method = owner not in (None, "(tl)", "(torch)", "(math)")
    if is_method and name in _DROPPED_METHODS:
        yield _DROPPED_METHODS[name], call, str(owner)
    if owner is None and name in _DROPPED_FUNCTIONS:
        yield _DROPPED_FUNCTIONS[name], call, operands[0]
    if name == "wide":
        yield "cast", call, f"{text(call)}.half().to({text(call)}.dtype)"
    if name == "where":
        yield from (("mask", call, each) for each in operands[1:])
    if name in ("min", "max", "minimum", "maximum") and len(operands) == 2 and not is_method:
        yield from (("bound", call, each) for each in operands)
    if name in ("cdiv", "ceil_div"):
        yield "bound", call, f"({operands[0]}) // ({operands[1]})"
    if name == "stride" and owner:
        yield "stride", call, _contiguous_strides(owner) + "".join(f"[{each}]" for each in operands)
        if operands:
            yield "stride", call, "1"
    if name in _SWAPPED and not (name == "sum" and not is_method):
        yield "operator", call.func, f"{owner}.{_SWAPPED[name]}" if owner else _SWAPPED[name]
    # A record's fields are all required, so leaving one out would only raise.
    for keyword in call.keywords if name.islower() else ():
        if keyword.arg not in (None, "other", *_UNTOUCHED_KEYWORDS):
            dropped = ("mask", "other") if keyword.arg == "mask" else (keyword.arg,)
            without = ast.Call(call.func, call.args, [each for each in call.keywords if each.arg not in dropped])
            yield "mask" if keyword.arg == "mask" else "argument", call, text(without)


def _of_arithmetic(node: ast.BinOp) -> Iterator[_Change]:
    left, right = f"({text(node.left)})", f"({text(node.right)})"
    if isinstance(node.op, ast.BitAnd | ast.BitOr):
        yield from (("mask", node, each) for each in (left, right))
        yield "mask", node, f"{left} {'|' if isinstance(node.op, ast.BitAnd) else '&'} {right}"
    elif type(node.op) in _OPERATORS:
        is_stride = isinstance(node.op, ast.Mult) and any(word in right for word in ("stride", "view[", "source_"))
        yield "stride" if is_stride else "term", node, left
        if isinstance(node.op, ast.Add | ast.Mult):
            yield "term", node, right
        # Joining or repeating a list is no arithmetic.
        if not any(isinstance(each, ast.List | ast.Tuple) for each in (node.left, node.right)):
            yield "operator", node, f"{left} {_OPERATORS[type(node.op)]} {right}"


def _of_the_rest(node: ast.expr) -> Iterator[_Change]:
    match node:
        case ast.Compare(left=left, ops=[op], comparators=[right]):
            for kind, table in (("bound", _NEIGHBOURS), ("operator", _OPPOSITES)):
                if type(op) in table:
                    yield kind, node, f"({text(left)}) {table[type(op)]} ({text(right)})"
            if isinstance(op, ast.Lt) and not isinstance(right, ast.Constant | ast.UnaryOp):
                yield "bound", right, f"({text(right)}) - 1"
        case ast.BoolOp():
            yield from (("term", node, text(each)) for each in node.values)
        case ast.IfExp():
            yield from (("statement", node, text(each)) for each in (node.body, node.orelse))
        case ast.UnaryOp(op=ast.USub() | ast.Not(), operand=operand):
            yield "operator", node, text(operand)
        case ast.Attribute(value=owner, attr=name) if name in _NARROWER:
            yield "cast", node, f"({text(owner)}).{_NARROWER[name]}"
        case ast.Name(id="inf"):
            yield "other", node, "1e4"
            yield "other", node, "0"
        case ast.Constant(value=bool(value)):
            yield "constant", node, str(not value)
        case ast.Constant(value=int(value)):
            yield from (("constant", node, str(each)) for each in (value + 1, value - 1) if each >= 0)
        case ast.Constant(value=float(value)):
            yield "constant", node, repr(value * 1.01 or 1.0)


def _off_by_one(kind: str, node: ast.expr) -> Iterator[_Change]:
    return ((kind, node, f"({text(node)}) {sign} 1") for sign in "+-")


def _contiguous_strides(tensor: str) -> str:
    return f"{tensor}.new_empty({tensor}.shape, device='meta').stride()"


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _names(*trees: ast.AST) -> set[str]:
    nodes = [node for tree in trees for node in ast.walk(tree)]
    return {node.arg if isinstance(node, ast.arg) else node.id for node in nodes if type(node) in (ast.arg, ast.Name)}


def _assigned(statement: ast.stmt) -> set[str]:
    nodes = list(ast.walk(statement))
    private = _names(*(node.target for node in nodes if isinstance(node, ast.comprehension)))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)} - private


def _is_literal(value: ast.expr) -> bool:
    return not _names(value)


def _span(source: str, node: Any) -> tuple[int, int]:
    lines = source.encode().splitlines(keepends=True)
    start, end = (sum(map(len, lines[: number - 1])) for number in (node.lineno, node.end_lineno))
    return start + node.col_offset, end + node.end_col_offset


def _parsed(changed: str, original: ast.AST) -> ast.AST:
    return ast.parse(changed if isinstance(original, ast.stmt) else f"({changed})")


def _one_line(code: str) -> str:
    return " ".join(code.split())
