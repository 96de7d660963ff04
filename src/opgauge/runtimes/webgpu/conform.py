"""The rewrites that make wgpu run a valid shader as the WGSL standard says. They keep its line numbers.

wgpu leaves workgroup memory as it finds it, though WGSL promises zeros. It rejects `enable subgroups;` although it has
the feature, and it lacks `subgroupElect`. A browser also pays for the zeroing, so it is right that it is timed.
"""

from collections.abc import Iterator

from opgauge.runtimes.webgpu.outline import Declaration, Outline, Tokens, closing, declare, split_commas

_ZERO = "opgauge_zero_workgroup"
_INDEX = "opgauge_index"


def extensions(outline: Outline) -> set[str]:
    """The names in the shader's `enable` directives."""
    directives = (statement for statement in outline.statements if statement[0].text == "enable")
    return {token.text for statement in directives for token in statement[1:]} - {","}


def without_subgroups_directive(outline: Outline) -> str:
    source = outline.source
    for statement in outline.statements:
        names = [token.text for token in statement[1:] if token.text != ","]
        if statement[0].text == "enable" and "subgroups" in names:
            start, end = statement[0].start, source.index(";", statement[-1].end) + 1
            kept = "".join(f"enable {name};" for name in names if name != "subgroups")
            lines = "\n" * source.count("\n", start, end)
            return without_subgroups_directive(Outline(source[:start] + kept + lines + source[end:]))
    return source


def with_subgroup_elect(outline: Outline) -> Outline:
    """Defines `subgroupElect` if the shader calls it. It is true in the first active invocation of a subgroup."""
    words = (token.text for statement in outline.statements for token in statement)
    if "subgroupElect" in outline.by_name or "subgroupElect" not in words:
        return outline
    return Outline(f"{outline.source}\nfn subgroupElect() -> bool {{ return subgroupExclusiveAdd(1u) == 0u; }}\n")


def with_zeroed_workgroup_memory(outline: Outline, entry: str) -> str:
    """The source, with `entry` zeroing all the workgroup memory that it uses before it does anything else."""
    source, function = outline.source, outline.by_name[entry]
    shared = [each for each in outline.variables_used_by(entry) if each.qualifiers == ["workgroup"]]
    if not shared:
        return source
    last = closing(function.rest, 0)
    index = _invocation_index(outline, function.rest[1:last])
    parameter = "" if index else f"@builtin(local_invocation_index) {_INDEX}: u32, "
    after_bracket = function.rest[0].end
    after_brace = next(token.end for token in function.rest[last:] if token.text == "{")
    threads = " * ".join(f"u32({outline.text(size)})" for size in split_commas(function.attributes["workgroup_size"]))
    statements = "\n".join(line for each in shared for line in _zeroing(outline, each.name, each.rest[1:], threads, 0))
    return (
        f"{source[:after_bracket]}{parameter}{source[after_bracket:after_brace]}"
        f" {_ZERO}({index or _INDEX});{source[after_brace:]}\n"
        f"fn {_ZERO}({_INDEX}: u32) {{\n{statements}\nworkgroupBarrier();\n}}\n"
    )


def _invocation_index(outline: Outline, parameters: Tokens) -> str | None:
    """The entry's own name for local_invocation_index, which WGSL does not let it ask for twice."""
    for parameter in map(declare, split_commas(parameters)):
        members = _members(outline, _resolved(outline, parameter.rest[1:]))
        for prefix, each in [("", parameter), *((f"{parameter.name}.", member) for member in members)]:
            if [token.text for token in each.attributes.get("builtin", [])][:1] == ["local_invocation_index"]:
                return prefix + each.name
    return None


def _zeroing(outline: Outline, place: str, type: Tokens, threads: str | None, depth: int) -> Iterator[str]:
    """Yields statements that zero `place`. Invocations divide the outermost array, inside which `threads` is None."""
    type = _resolved(outline, type)
    if type[0].text == "array":
        element, count = split_commas(type[2:-1])
        i, first, step = f"opgauge_{depth}", _INDEX if threads else "0u", threads or "1u"
        yield f"for (var {i} = {first}; {i} < u32({outline.text(count)}); {i} += {step}) {{"
        yield from _zeroing(outline, f"{place}[{i}]", element, None, depth + 1)
        yield "}"
    elif members := _members(outline, type):
        for member in members:
            yield from _zeroing(outline, f"{place}.{member.name}", member.rest[1:], threads, depth)
    else:
        is_atomic = type[0].text == "atomic"
        store = f"atomicStore(&{place}, 0);" if is_atomic else f"{place} = {outline.text(type)}();"
        yield f"if {_INDEX} == 0u {{ {store} }}" if threads else store


def _resolved(outline: Outline, type: Tokens) -> Tokens:
    while (named := outline.by_name.get(type[0].text)) and named.keyword == "alias":
        type = named.rest[1:]
    return type


def _members(outline: Outline, type: Tokens) -> list[Declaration]:
    named = outline.by_name.get(type[0].text)
    return list(map(declare, split_commas(named.rest[1:-1]))) if named and named.keyword == "struct" else []
