"""This module writes the code that draws a tensor like a recorded one."""

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from opgauge.tracing.modules.state import Unwritable, needs_gradient

STRIDED = '''def strided(values, strides):
    """The same values, in the layout that was recorded."""
    return torch.empty_strided(values.shape, strides, dtype=values.dtype).copy_(values)'''
# Up to this many integers are written out, as are up to `MOST_OFFSETS` that never fall.
MOST_LISTED = 16
MOST_OFFSETS = 1024


def drawn(tensor: Tensor, name: str, module: nn.Module, dtype: torch.dtype) -> str:
    """An expression for the argument `name` of `module`, in `dtype`. It may call `strided`."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unwritable(f"`{name}` is sparse, nested or quantised")
    own = tensor.detach()
    for dim in (dim for dim, stride in enumerate(tensor.stride()) if stride == 0 and tensor.shape[dim] > 1):
        own = own.narrow(dim, 0, 1)
    has_values = own.numel() > 0 and not (isinstance(own, FakeTensor) or own.is_meta or own.is_complex())
    text = _like_values(own, dtype) if has_values else _like_name(tuple(own.shape), dtype, name, module)
    if not own.is_contiguous():
        text = f"strided({text}, {own.stride()})"
    if own.shape != tensor.shape:
        text += f".expand({tuple(tensor.shape)})"
    return f"{text}.requires_grad_()" if needs_gradient(tensor) else text


def _like_values(tensor: Tensor, dtype: torch.dtype) -> str:
    shape = tuple(tensor.shape)
    if dtype is torch.bool:
        return _mask(tensor)
    if not dtype.is_floating_point:
        return _integers(tensor)
    values = tensor.double()
    if (is_masked := values <= min(torch.finfo(tensor.dtype).min / 2, -1e4)).any():
        fill = "-torch.inf" if values.isinf().any() else f"torch.finfo({dtype}).min"
        return f"torch.zeros({shape}, dtype={dtype}).masked_fill({_mask(is_masked)}, {fill})"
    values = values.nan_to_num(0, 0, 0)
    low, high = float(values.min()), float(values.max())
    if low >= 0 and high > 0:
        # They may be variances or probabilities. A constant would hide a kernel's faults.
        return f"torch.empty({shape}).uniform_({low if low < high else high / 2:.3g}, {high:.3g}).to({dtype})"
    return _normal(shape, dtype, float(values.square().mean().sqrt()) or 1.0)


def _normal(shape: tuple[int, ...], dtype: torch.dtype, size: float = 1.0) -> str:
    if dtype.itemsize > 1 and 0.5 <= size <= 2:
        return f"torch.randn({shape}, dtype={dtype})"
    return f"(torch.randn({shape}) * {size:.2g}).to({dtype})"


def _mask(mask: Tensor) -> str:
    shape = tuple(mask.shape)
    if mask.all() or not mask.any():
        return f"torch.full({shape}, {bool(mask.any())})"
    if mask.dim() > 1:
        causal = torch.ones_like(mask).tril(shape[-1] - shape[-2])
        if torch.equal(mask, causal) or torch.equal(mask, ~causal):
            return f"({'' if torch.equal(mask, causal) else '~'}{_causal(shape)})"
    # The first column keeps its commoner value, so that no row of an attention mask hides everything.
    first = bool(mask[..., 0].double().mean() > 0.5)
    return f"(torch.rand({shape}) < {float(mask.double().mean()):.2g}).index_fill(-1, torch.tensor([0]), {first})"


def _causal(shape: tuple[int, ...]) -> str:
    return f"torch.ones({shape}, dtype=torch.bool).tril({shape[-1] - shape[-2]})"


def _integers(tensor: Tensor) -> str:
    shape, dtype, low, high = tuple(tensor.shape), tensor.dtype, int(tensor.min()), int(tensor.max())
    are_offsets = tensor.dim() == 1 and len(tensor) <= MOST_OFFSETS and bool((tensor[1:] >= tensor[:-1]).all())
    if low == high:
        return f"torch.full({shape}, {low}, dtype={dtype})"
    if high - low + 1 == shape[-1] and (tensor == torch.arange(low, high + 1, device=tensor.device)).all():
        return _positions(shape, dtype, low)
    if are_offsets or tensor.numel() <= MOST_LISTED:
        return f"torch.tensor({tensor.tolist()}, dtype={dtype})"
    if low < 0 <= high and (tensor[tensor < 0] == low).all():
        # One negative value is a mark, such as an ignored label. The numbers between it and 0 are not valid.
        marked = f"torch.rand({shape}) < {float((tensor < 0).double().mean()):.2g}"
        return f"torch.randint({high + 1}, {shape}, dtype={dtype}).masked_fill({marked}, {low})"
    return f"torch.randint({low}, {high + 1}, {shape}, dtype={dtype})"


def _positions(shape: tuple[int, ...], dtype: torch.dtype, start: int) -> str:
    row = f"torch.arange({start}, {start + shape[-1]}, dtype={dtype})"
    return f"{row}.repeat({(*shape[:-1], 1)})" if len(shape) > 1 else row


def _like_name(shape: tuple[int, ...], dtype: torch.dtype, name: str, module: nn.Module) -> str:
    """A fake tensor has no values, so valid ones must follow from the argument's name and from the module."""
    if dtype.is_floating_point or dtype.is_complex:
        return _normal(shape, dtype)
    if dtype is torch.bool and len(shape) > 2:
        return _causal(shape)
    if dtype is torch.bool or "mask" in name or 0 in shape:
        return f"torch.ones({shape}, dtype={dtype})"
    if "position" in name and shape:
        return _positions(shape, dtype, 0)
    if "token_type" in name:
        return f"torch.zeros({shape}, dtype={dtype})"
    if type(experts := getattr(module, "num_experts", None)) is int and shape and shape[-1] <= experts:
        return f"torch.rand({(*shape[:-1], experts)}).topk({shape[-1]}).indices.to({dtype})"
    if tables := [each.num_embeddings for each in module.modules() if isinstance(each, nn.Embedding)]:
        return f"torch.randint({tables[0]}, {shape}, dtype={dtype})"
    raise Unwritable(f"no valid integers are known for `{name}`; a script can trace it on real tensors")
