import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opgauge.cases.merging.canonical import canonical_arguments
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import Arguments, Constant, Dtype, TensorSpec, contiguous_strides
from opgauge.records.case import case_id


@st.composite
def tensors(draw):
    shape = tuple(draw(st.lists(st.integers(0, 300), max_size=4)))
    stride = draw(st.none() | st.tuples(*[st.integers(0, 9999)] * len(shape)))
    stride = None if stride == contiguous_strides(shape) else stride
    return TensorSpec(shape, draw(st.sampled_from(Dtype)), stride, draw(st.sampled_from([None, None, 7])))


scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False)
    | st.sampled_from([*Dtype, Constant("strided"), "cuda", "T([1], f16)", "T([], b8)", "100%s", "it's \\ #"])
)
values = st.recursive(scalars | tensors(), lambda inner: st.lists(inner, max_size=3), max_leaves=6)
arguments = st.builds(
    Arguments, st.lists(values, max_size=4), st.dictionaries(st.sampled_from(["z", "dtype", "a"]), values)
)


@given(arguments)
def test_text_round_trips(original):
    assert parse_arguments(str(original)) == original


@given(arguments, st.sampled_from([", ", ",", ",  "]))
def test_the_bulk_path_agrees_with_the_parser(original, comma):
    text = str(original).replace(", ", comma)
    parsed = parse_arguments(text)
    assert canonical_arguments(text) == (str(parsed), sum(tensor.nbytes for tensor in parsed.tensors()))


def test_reads_every_kind_of_value():
    parsed = parse_arguments("((T([6, 476], i64, stride=(0, 1)), -1, [False, None], -inf), {'layout': th.strided})")
    assert parsed.positional == [TensorSpec((6, 476), Dtype.i64, (0, 1)), -1, [False, None], -math.inf]
    assert parsed.keyword == {"layout": Constant("strided")}


@pytest.mark.parametrize(
    "spelling",
    [
        "((T([2,3],'f16',[1,2]),T([4],f32,stride=(1,)),[1,2],),{'device':'cuda','dtype':torch.bool})",
        '([T((2, 3), torch.float16, stride=[1, 2]), T([4], "f32"), (1, 2)], {"dtype": "b8", "device": "cuda"})',
        "((T([2, 3], F16, stride=(1, 2)), T([4], f32, stride=(1,)), [1, 2]), {'device': 'cuda', 'dtype': b8})",
    ],
)
def test_spellings_share_one_text(spelling):
    text = "((T([2, 3], f16, stride=(1, 2)), T([4], f32), [1, 2]), {'dtype': b8, 'device': 'cuda'})"
    assert canonical_arguments(spelling) == (text, 28)


def test_ids_never_change():
    args = "((T([512], f32, seed=741, scale=0.1), T([256, 512], f32, seed=742, scale=0.1)), {})"
    assert case_id("ai.onnx.Scan", canonical_arguments(args)[0]) == "f68a59b45336b8d8"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("((__import__('os').getpid(),), {})", "not allowed"),
        ("((2**9999999,), {})", "not allowed"),
        ("((torch.load,), {})", "not allowed"),
        ("((T([2], f17),), {})", "unknown dtype or name 'f17'"),
        ("((T([2]),), {})", "needs a shape and a dtype"),
        ("((T([-2], f16),), {})", "whole numbers"),
        ("((T([2.5], f16),), {})", "whole numbers"),
        ("((T([2, 3], f16, stride=(1,)),), {})", "its stride has 1"),
        ("((T([2], f16, colour=1),), {})", "'colour'"),
        ("((T([4294967296, 4294967296], f16),), {})", "more than 2\\^63"),
        ("((T([2], f16, values=[1]),), {})", "needs 2 values, not 1"),
        ("((T([1], u8, values=[256]),), {})", "uint8 cannot hold the value 256"),
        ("((T([1], i32, values=[nan]),), {})", "cannot hold the value nan"),
        ("((T([2], f16)), {})", "needs a comma"),
        ("((T([2], f16),), {'a': 1, 'a': 2})", "given twice"),
        ("((T([2], f16), ...", "cannot parse"),
        ("T([2], f16)", "must look like"),
        pytest.param(f"((T({[1] * 65}, f16),), {{}})", "the limit is 64", id="rank"),
        pytest.param("((" + "[" * 50 + "]" * 50 + ",), {})", "nested more than", id="depth"),
        pytest.param("((" + "-" * 90000 + "1,), {})", "nested", id="signs"),
        pytest.param("((" + "1+" * 90000 + "1,), {})", "nested", id="sums"),
        pytest.param("((" + "1, " * 400000 + "), {})", "the limit is 1,000,000", id="length"),
    ],
)
def test_refuses_what_is_not_plain_data(text, cause):
    with pytest.raises(ValueError, match=cause):
        canonical_arguments(text)
