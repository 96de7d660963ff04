"""The sandbox for a package's expressions and templates: what they mean, what they reach and where they are stopped."""

import math

import pytest

from opgauge.expressions import limits
from opgauge.expressions.limits import PastLimit
from opgauge.expressions.sandbox import Malformed, render, value_of

NAMES = {"shape": [2, 3, 4], "attrs": {"values": [7], "axis": -1}}


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("8 / 2", 4),
        ("7 / 2", 3.5),
        ("1 / 0", math.inf),
        ("-7 % 3", -1),
        ("(-2.5) | int", -3),
        ("2 ** 53 + 1", 2**53),
        ("not []", False),
        ("[1] == [1]", False),
        ("2 < 3 == true", True),
        ("1 + 2 ~ 'u'", "3u"),
        ("'is ' ~ true", "is true"),
        ("attrs.values", [7]),
        ("shape.length", 3),
        ("missing is defined", False),
        ("[numel(shape), dim(shape, attrs.axis), rows(shape, 1), outer(shape, 1), inner(shape, 1)]", [24, 4, 8, 2, 4]),
        ("[ceilDiv(9, 4), pow2ceil(9), pow2ceil(0), log2ceil(9), floor(-0.5), max(1, 5, 2)]", [3, 16, 1, 4, -1, 5]),
        ("prefix(shape, 1) + fill(1, 2) + suffix(shape, 2)", [2, 1, 1, 4]),
        ("[moveAxis(shape, 0, -1), permuteShape(shape, reversedAxes(3))]", [[3, 4, 2], [4, 3, 2]]),
        ("[broadcastShape([3, 1], [2, 1, 0]), matmulShape(shape, [4])]", [[2, 3, 0], [2, 3]]),
        ("[broadcastable([3, 1], shape), broadcastable(shape, [4]), sameShape(shape, shape)]", [True, False, True]),
        ("[hasAxis([-1], 2, 3), axisValue([5, 6], [0, -1], 2, 3), axisValue([5], [0], 1, 3, 9)]", [True, 6, 9]),
        ("[isUniqueIntList([0, -1], -3, 3, 3), isUniqueIntList([2, -1], -3, 3, 3)]", [True, False]),
        ("[has(attrs, 'axis'), has(attrs, 'items'), pick([[false, 1], [true, 2]], 3)]", [True, False, 2]),
        ("[dtypeBytes('f16'), dtypeBytes('int8'), onnxDtypeCode('bool')]", [2, 4, 9]),
    ],
)
def test_an_expression_means_what_it_does_in_javascript(expression, value):
    assert repr(value_of(expression, NAMES)) == repr(value)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ 8 / 2 }} {{ 8 // 2 }} {{ true }} {{ none }}{{ shape }} {{ 0.0000001 }}", "4.0 4 true [2, 3, 4] 1e-7"),
        ("  {% if shape %}\na\n  {% endif %}\nb", "a\nb"),
        ("{% for i in range(9) if i % 2 %}{% if i > 5 %}{% break %}{% endif %}{{ i }}{% endfor %}", "135"),
        ("{% for n in shape %}{{ n }}{{ '' if loop.last else ', ' }}{% endfor %}", "2, 3, 4"),
        ("{% set s = namespace(n=1) %}{% for n in shape %}{% set s.n = s.n * n %}{% endfor %}{{ s.n }}", "24"),
        (
            "{% macro m(a, b=a + 1) %}{{ a }}{{ b }}{{ n }} {% endmacro %}{% for n in [8] %}{{ m(1) }}{% endfor %}",
            "128 ",
        ),
        ("{% set t %}a{{ 1 }}{% endset %}{{ t | upper }}{{ shape | join('x') }}", "A12x3x4"),
    ],
)
def test_a_template_renders_as_it_does_in_javascript(template, text):
    assert render(template, NAMES) == text


@pytest.mark.parametrize("owner", ["shape", "attrs", "'a'", "numel", "range", "namespace()", "attrs.items"])
def test_pythons_attributes_are_out_of_reach(owner):
    for name in ("__class__", "__globals__", "format", "append", "func"):
        assert render(f"{{{{ {owner}.{name} is defined }}}}", NAMES) == "false"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("\n{% import 'other' as other %}", "line 2: .* no `import`"),
        ("{% extends 'other' %}", "no `extends`"),
        ("{{ shape | attr('append') }}", "no filter `attr`"),
        ("{{ 'a' * 1000 }}", "cannot take a string and a number"),
        ("{% set attrs.axis = 0 %}", "not a namespace"),
        ("\n\n{{ raise_exception('rank ' ~ 3) }}", "line 3: rank 3"),
    ],
)
def test_a_template_can_neither_load_files_nor_change_the_call(template, cause):
    with pytest.raises(ValueError, match=cause):
        render(template, NAMES)


def test_a_misspelled_name_is_an_error_even_in_a_branch_that_is_not_taken():
    with pytest.raises(Malformed, match="`shap` is not defined"):
        value_of("1 if true else shap", NAMES)


def doubling(start, twice):
    return f"{{% set s = namespace(v={start}) %}}{{% for i in range(64) %}}{{% set s.v = {twice} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ range(10 ** 12) }}", "characters and list items"),
        ("{{ fill(0, 10 ** 12) }}", "characters and list items"),
        ("{{ 'a\nb' | indent(10 ** 12) }}", "characters and list items"),
        ("{{ fill('a', 9999) | join(fill('a', 9999) | join) }}", "characters and list items"),
        (doubling("'a'", "s.v ~ s.v"), "characters and list items"),
        (doubling("[1]", "s.v + s.v"), "characters and list items"),
        (doubling("'aa'", "s.v.replace('a', s.v)"), "characters and list items"),
        (doubling("[1]", "[s.v, s.v]") + "{{ s.v }}", "steps"),
        ("{% for i in range(999) %}{% for j in range(999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "nested too deeply"),
        ("{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}", "nested too deeply"),
        ("a" * 500_001, "the limit is 500,000"),
    ],
    ids=lambda text: text[:60],
)
def test_a_template_is_stopped_at_its_limits(monkeypatch, template, cause):
    monkeypatch.setattr(limits, "MAX_STEPS", 20_000)
    with pytest.raises(PastLimit, match=cause):
        render(template, NAMES)


def test_a_huge_power_overflows_and_a_long_expression_is_refused():
    assert value_of("9 ** (9 ** 99)", NAMES) == math.inf
    with pytest.raises(PastLimit, match="the limit is 20,000"):
        value_of("1 + " * 5000 + "1", NAMES)


def test_the_evaluations_of_one_call_share_its_time(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.05)

    def evaluate_many():
        with limits.limited():
            for _ in range(10**6):
                value_of("numel(shape)", NAMES)

    with pytest.raises(PastLimit, match=r"more than 0\.05 s"):
        evaluate_many()
