"""Oracles of the recurrent layers. ONNX's reference ignores their `clip`, `activations` and `sequence_lens`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from opgauge.ops.onnx.oracles.quantised import centred, dynamically_rounded
from opgauge.ops.operator import Function

Activation = Callable[[Tensor], Tensor]
# Takes a direction's number, one step of the projected input and the states. Returns the next states, hidden first.
Cell = Callable[[int, Tensor, list[Tensor]], list[Tensor]]

# Each has the defaults of its alpha and beta, if it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], *tuple[float, ...]]] = {
    **{name: (getattr(functional, name),) for name in ("relu", "tanh", "sigmoid", "softsign", "softplus")},
    "affine": (lambda x, alpha, beta: alpha * x + beta, 1, 0),
    "leakyrelu": (functional.leaky_relu, 0.01),
    "thresholdedrelu": (lambda x, alpha: x * (x >= alpha), 1),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).tanh(), 1, 1),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), 0.2, 0.5),
    "elu": (functional.elu, 1),
}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[Activation]:
    """Only an activation that takes an alpha or a beta uses one up."""
    given = iter(alphas), iter(betas)
    for name in names:
        function, *defaults = _ACTIVATIONS[(name.decode() if isinstance(name, bytes) else name).lower()]
        yield partial(_applied, function, [next(each, usual) for each, usual in zip(given, defaults, strict=False)])


def _applied(function: Callable[..., Tensor], numbers: list[float], x: Tensor) -> Tensor:
    return function(x, *numbers)


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else x.clamp(-clip, clip)


def _unrolled(
    cell: Cell,
    projected: Tensor,
    initial: list[Tensor | None],
    lengths: Tensor | None,
    hidden: int,
    direction: str,
    layout: int,
) -> list[Tensor]:
    """Runs a cell over the steps. Past a sequence's end, its output is 0 and its states stay as they are."""
    projected = projected.transpose(1, 2) if layout else projected
    ways, steps, batch, _ = projected.shape
    if ways != 1 + (direction == "bidirectional"):
        raise ValueError("the weights do not fit `direction`")
    y, finals = projected.new_zeros(steps, ways, batch, hidden), []
    ends = torch.full((batch, 1), steps, device=y.device) if lengths is None else lengths.view(batch, 1)
    for way in range(ways):
        states = [y.new_zeros(batch, hidden) if each is None else each.select(layout, way) for each in initial]
        for step in reversed(range(steps)) if way or direction == "reverse" else range(steps):
            following = cell(way, projected[way, step], states)
            states = [new.where(step < ends, old) for new, old in zip(following, states, strict=True)]
            y[step, way] = states[0].where(step < ends, 0)
        finals.append(states)
    outputs = [y.permute(2, 0, 1, 3).contiguous() if layout else y]
    return outputs + [torch.stack(each, layout) for each in zip(*finals, strict=True)]


def _projected(x: Tensor, w: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the input's share of the gates for each direction and step, and the bias of the hidden state's share."""
    first, second = (
        (w.new_zeros(len(w), 2 * w.shape[1]) if bias is None else bias).view(len(w), 2, w.shape[1]).unbind(1)
    )
    return x @ w.mT[:, None] + first[:, None, None], second


def _rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    direction: str,
    hidden_size: int = 0,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Tensor]:
    functions = list(_activations(activations or ["Tanh"] * 2, activation_alpha, activation_beta))
    projected, added = _projected(x, w, bias)

    def cell(way: int, given: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [functions[way](_clipped(given + states[0] @ r[way].T + added[way], clip))]

    return _unrolled(cell, projected, [initial], lengths, hidden_size or r.shape[2], direction, layout)


def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    direction: str,
    hidden_size: int = 0,
    linear_before_reset: int = 0,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Tensor]:
    functions = list(_activations(activations or ["Sigmoid", "Tanh"] * 2, activation_alpha, activation_beta))
    projected, added = _projected(x, w, bias)

    def cell(way: int, given: Tensor, states: list[Tensor]) -> list[Tensor]:
        (f, g), (h,) = functions[2 * way : 2 * way + 2], states
        new, old = given.chunk(3, 1), (h @ r[way].T + added[way]).chunk(3, 1)
        update, reset = (f(_clipped(new[gate] + old[gate], clip)) for gate in (0, 1))
        kept = reset * old[2] if linear_before_reset else (reset * h) @ r[way].chunk(3)[2].T + added[way].chunk(3)[2]
        return [g(_clipped(new[2] + kept, clip)).lerp(h, update)]

    return _unrolled(cell, projected, [initial], lengths, hidden_size or r.shape[2], direction, layout)


def _lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    w_scale: Tensor | None = None,
    w_zero: Tensor | None = None,
    r_scale: Tensor | None = None,
    r_zero: Tensor | None = None,
    *,
    direction: str,
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Tensor]:
    """LSTM, or DynamicQuantizeLSTM, whose weights are quantised and transposed, and which quantises what meets them."""
    functions = list(_activations(activations or ["Sigmoid", "Tanh", "Tanh"] * 2, activation_alpha, activation_beta))
    if w_scale is not None and r_scale is not None:
        x, w, r = dynamically_rounded(x), _dequantised(w, w_scale, w_zero), _dequantised(r, r_scale, r_zero)
    projected, added = _projected(x, w, bias)
    peeps = r.new_zeros(len(r), 3, 1) if peepholes is None else peepholes.view(len(r), 3, r.shape[2])

    def cell(way: int, given: Tensor, states: list[Tensor]) -> list[Tensor]:
        (f, g, squash), (h, c) = functions[3 * way : 3 * way + 3], states
        gates = (given + (h if r_scale is None else dynamically_rounded(h)) @ r[way].T + added[way]).chunk(4, 1)
        taken = f(_clipped(gates[0] + peeps[way, 0] * c, clip))
        kept = 1 - taken if input_forget else f(_clipped(gates[2] + peeps[way, 2] * c, clip))
        c = kept * c + taken * g(_clipped(gates[3], clip))
        return [f(_clipped(gates[1] + peeps[way, 1] * c, clip)) * squash(c), c]

    return _unrolled(cell, projected, [initial_h, initial_c], lengths, hidden_size or r.shape[2], direction, layout)


def _dequantised(weights: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return (
        centred(weights, None if zero is None else zero.view(len(weights), 1, -1)) * scale.view(len(weights), 1, -1)
    ).mT


ORACLES: dict[str, Function] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm, "com.microsoft.DynamicQuantizeLSTM": _lstm}
