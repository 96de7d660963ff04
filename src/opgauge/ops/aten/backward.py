"""Rules for backward operators that take tensors saved by their forward pass, and for those forward passes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from opgauge.ops.domains import Between, Derived, Domain, Positive, Signed
from opgauge.ops.rule import LEAST_NORMALISED, Accuracy, Named, Rule
from opgauge.records.errors import Unjudgeable

aten = torch.ops.aten


def _saved(forward: Callable[[Named], Any], *names: str, **others: Domain) -> Rule:
    """A rule that runs `forward`, and passes its last outputs as the arguments with these `names`."""

    def derive(a: Named) -> Mapping[str, torch.Tensor]:
        return dict(zip(names, forward(a)[-len(names) :], strict=True))

    return Rule(values=lambda _: dict.fromkeys(names, Derived()) | others, derive=derive)


def _softmax_backward(forward: Callable[..., torch.Tensor]) -> Rule:
    # The logits are not an argument. Any will do, as long as they are not in step with the gradient.
    rule = _saved(lambda a: [forward(a.grad_output.flip(a.dim).to(a.output.dtype), a.dim, False)], "output")
    return replace(rule, is_searchable=_follows_a_softmax)


def _follows_a_softmax(a: Named) -> bool:
    """Any other `input_dtype` is ignored by ATen's CPU kernel, and obeyed by PyTorch's decomposition."""
    return a.input_dtype is a.grad_output.dtype or (a.input_dtype, a.grad_output.dtype) == (torch.half, torch.float)


def _normalises_enough(a: Named) -> bool:
    """Whether each row, group or channel of a norm has enough elements."""
    shape = a.input.shape
    if hasattr(a, "normalized_shape"):
        count = math.prod(a.normalized_shape)
    else:
        count = math.prod(shape[1:]) // a.group if hasattr(a, "group") else shape[0] * math.prod(shape[2:])
    return bool(count >= LEAST_NORMALISED)


def _without_half_to_float(softmax: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda x, dim, half_to_float: softmax(x, dim, False)


def _rms_norm(x: torch.Tensor, shape: list[int], weight: torch.Tensor | None, eps: float | None) -> Any:
    """Gives 0 beside an infinity, where ATen's CUDA kernel gives NaN. The default epsilon is float32's."""
    squares = x.square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (squares + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt()
    return x * scale if weight is None else x * scale * weight, scale


def _require_sound_shapes(a: Named) -> None:
    count = len(a.normalized_shape)
    is_misshapen = count > 1 or (a.weight is None and any(a.output_mask[1:]))
    if a.input.is_cuda and is_misshapen and a.input.shape[:-count].numel() > 2**16:
        raise Unjudgeable("on CUDA, ATen 2.11 gives a parameter's gradient a wrong shape for so many rows")


def _on_contiguous_images(backward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Avoids a bug: on CUDA, ATen 2.11 forgets the padding of a channels-last image (pytorch/pytorch#188344)."""
    return lambda grad, image, *rest, **options: backward(grad.contiguous(), image.contiguous(), *rest, **options)


def _rnn_forward(a: Named) -> Any:
    options = (a.mode, a.hidden_size, a.proj_size, a.num_layers, a.batch_first, a.dropout, True, a.bidirectional)
    return aten._cudnn_rnn(
        a.input, a.weight, a.weight_stride0, None, a.hx, a.cx, *options, a.batch_sizes, a.dropout_state
    )


def _rnn_saved(a: Named) -> dict[str, torch.Tensor]:
    output, _, _, reserve, weight_buf = _rnn_forward(a)
    return {"output": output, "reserve": reserve, "weight_buf": weight_buf}


def _rnn_values(a: Named) -> dict[str, Domain]:
    """Draws weights at PyTorch's initial scale. With larger ones the recurrence is chaotic, and no bound holds."""
    saved = dict.fromkeys(["output", "reserve", "weight_buf"], Derived()) if hasattr(a, "reserve") else {}
    return {"weight": Signed(scale=1 / math.sqrt(3 * a.hidden_size)), **saved}


def _rnn_backward_oracle(backward: Any) -> Callable[..., Any]:
    """Runs the forward pass again in float64, because cuDNN's `reserve` buffer is opaque and cannot be widened."""
    names = [parameter.name for parameter in backward._schema.arguments]

    def oracle(*positional: Any) -> Any:
        named = dict(zip(names, positional, strict=True))
        return backward(*(named | _rnn_saved(SimpleNamespace(**named))).values())

    return oracle


_NORMS = {
    **dict.fromkeys(
        ["native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"],
        Rule(values=lambda _: {"running_var": Positive()}, saves_statistics=True),
    ),
    **dict.fromkeys(["native_layer_norm", "native_group_norm"], Rule(saves_statistics=True)),
    "native_batch_norm_backward": _saved(
        lambda a: aten.native_batch_norm(a.input, a.weight, None, a.running_mean, a.running_var, a.train, 0.1, a.eps),
        "save_mean",
        "save_invstd",
        running_var=Positive(),
    ),
    # Its last output is cuDNN's own buffer.
    "cudnn_batch_norm": Rule(values=lambda _: {"running_var": Positive()}, meaningful_outputs=3),
    "cudnn_batch_norm_backward": _saved(
        lambda a: aten.cudnn_batch_norm(a.input, a.weight, a.weight, None, None, True, 0.1, a.epsilon),
        "save_mean",
        "save_var",
        "reserveSpace",
    ),
    "native_layer_norm_backward": replace(
        _saved(lambda a: aten.native_layer_norm(a.input, a.normalized_shape, a.weight, a.bias, 1e-5), "mean", "rstd"),
        require_safe=_require_sound_shapes,
    ),
    "_fused_rms_norm": Rule(oracle=lambda _: _rms_norm),
    "_fused_rms_norm_backward": replace(
        _saved(lambda a: aten._fused_rms_norm(a.input, a.normalized_shape, a.weight, 1e-6), "rstd"),
        require_safe=_require_sound_shapes,
    ),
    "native_group_norm_backward": _saved(
        lambda a: aten.native_group_norm(a.input.contiguous(), a.weight, None, a.N, a.C, a.HxW, a.group, 1e-5),
        "mean",
        "rstd",
    ),
}

RULES = {
    **{name: replace(rule, is_searchable=_normalises_enough) for name, rule in _NORMS.items()},
    "_softmax": Rule(oracle=_without_half_to_float),
    "_log_softmax": Rule(oracle=_without_half_to_float, gives_log_scores=True),
    "_softmax_backward_data": _softmax_backward(aten._softmax),
    "_log_softmax_backward_data": _softmax_backward(aten._log_softmax),
    "avg_pool2d_backward": Rule(accuracy=Accuracy.SUM, oracle=_on_contiguous_images),
    "sigmoid_backward": Rule(values=lambda _: {"output": Between(0, 1, planted=(0, 1))}),
    "tanh_backward": Rule(values=lambda _: {"output": Between(-1, 1, planted=(-1, 1))}),
    # After the output and the two states come cuDNN's own buffers.
    "_cudnn_rnn": Rule(values=_rnn_values, meaningful_outputs=3),
    "_cudnn_rnn_backward": Rule(
        values=_rnn_values, derive=_rnn_saved, oracle=_rnn_backward_oracle, scratch=frozenset({"reserve"})
    ),
}
