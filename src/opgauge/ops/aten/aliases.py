"""An alias is another name under which PyTorch offers the same computation. This module finds an operator's aliases.

Most follow from PyTorch's naming conventions and its documentation, and the rest are listed here. An operator that can
merely stand in for another, as `clamp_min` can for `relu` or `bmm` for `mm`, is no alias.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import torch

# Every overload that PyTorch itself has registered. This is read before any kernel can add its own.
STOCK_OVERLOADS = frozenset(torch._C._dispatch_get_all_op_names())

# These mark a form of an operator: for a list of tensors, for one backend, without checks, or without mutation.
_PREFIX = re.compile(r"^_*(?:(?:foreach|special|native|unsafe|cudnn|mkldnn|miopen)_+)*")
_SUFFIX = re.compile(r"(?:_functional|_impl|_overrideable)?_*$")
_DOCUMENTED = re.compile(r"\bAlias (?:for|of) :func:`torch\.(?:nn\.functional\.)?([\w.]+)`")

# Each paragraph names one computation. A name stands for all of its forms, so `batch_norm` covers `cudnn_batch_norm`.
_LISTED = """
    convolution convolution_mode convolution_transpose convolution_relu convolution_add_relu depthwise_convolution
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc conv_depthwise2d conv_depthwise3d
    thnn_conv2d slow_conv2d_forward slow_conv3d slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d
    slow_conv_transpose2d slow_conv_transpose3d nnpack_spatial_convolution convolution_pointwise
    convolution_transpose_pointwise conv2d_run

    convolution_backward slow_conv2d_backward

    batch_norm batch_norm_legit batch_norm_legit_no_training batch_norm_no_update batch_norm_with_update
    batch_norm_impl_index

    batch_norm_backward batch_norm_impl_index_backward

    scaled_dot_product_attention scaled_dot_product_attention_math scaled_dot_product_flash_attention
    scaled_dot_product_flash_attention_for_cpu scaled_dot_product_efficient_attention scaled_dot_product_cudnn_attention
    scaled_dot_product_fused_attention flash_attention_forward efficient_attention_forward attention_forward

    scaled_dot_product_flash_attention_backward scaled_dot_product_flash_attention_for_cpu_backward
    scaled_dot_product_efficient_attention_backward scaled_dot_product_cudnn_attention_backward
    scaled_dot_product_fused_attention_overrideable_backward flash_attention_backward efficient_attention_backward
    attention_backward

    rms_norm fused_rms_norm

    weight_norm weight_norm_interface

    softmax safe_softmax

    log_sigmoid log_sigmoid_forward

    dropout fused_dropout

    linear linear_pointwise mkl_linear

    scaled_mm scaled_mm_v2

    scaled_grouped_mm scaled_grouped_mm_v2

    weight_int4pack_mm weight_int4pack_mm_for_cpu

    embedding_bag embedding_bag_forward_only

    embedding_backward embedding_dense_backward

    embedding_bag_backward embedding_bag_dense_backward

    max_pool1d max_pool1d_with_indices

    max_pool2d max_pool2d_with_indices

    max_pool3d max_pool3d_with_indices

    max_pool2d_backward max_pool2d_with_indices_backward

    max_pool3d_backward max_pool3d_with_indices_backward

    nll_loss nll_loss_forward nll_loss_nd

    nll_loss2d nll_loss2d_forward

    multilabel_margin_loss multilabel_margin_loss_forward

    grid_sampler grid_sampler_2d grid_sampler_2d_cpu_fallback grid_sampler_3d

    grid_sampler_backward grid_sampler_2d_backward grid_sampler_2d_cpu_fallback_backward

    affine_grid_generator affine_grid

    unique unique2

    norm linalg_vector_norm

    cross linalg_cross

    lgamma gammaln

    sub rsub

    to to_copy

    bitwise_and and iand

    bitwise_or or ior

    bitwise_xor xor ixor

    bitwise_left_shift lshift ilshift

    bitwise_right_shift rshift irshift
"""


def aliases_of(name: str) -> frozenset[str]:
    """All the names in the dispatcher, such as "aten::abs_", for the computation of the one given."""
    family = name if name.endswith("__") else name.removesuffix("_")
    return _aliases().get(_computation(name), frozenset()) | {family, f"{family}_"}


@cache
def _aliases() -> dict[str, frozenset[str]]:
    """The dispatcher's names, by their computation."""
    names = defaultdict(set)
    for name in {overload.partition(".")[0] for overload in STOCK_OVERLOADS}:
        if name.startswith(("aten::", "mkl")):
            names[_computation(name)].add(name)
    return {computation: frozenset(group) for computation, group in names.items()}


def _computation(name: str) -> str:
    """One word that an operator shares with all of its aliases."""
    stem = _stem(name.partition("::")[2])
    return _first_names().get(stem, stem)


def _stem(name: str) -> str:
    return _SUFFIX.sub("", _PREFIX.sub("", name), count=1)


@cache
def _first_names() -> dict[str, str]:
    """Maps each stem that has aliases to the first of them."""
    groups: dict[str, set[str]] = {}
    for names in (*map(str.split, _LISTED.split("\n\n")), *_documented_pairs(), *_view_pairs()):
        merged = {each for stem in map(_stem, names) for each in groups.get(stem, {stem})}
        groups |= dict.fromkeys(merged, merged)
    return {stem: min(group) for stem, group in groups.items()}


def _documented_pairs() -> Iterator[tuple[str, str]]:
    """PyTorch's docstrings say, for example, that `absolute` is an "Alias for torch.abs"."""
    for module, prefix in ((torch, ""), (torch.special, "special_"), (torch.linalg, "linalg_")):
        for name, function in vars(module).items():
            if type(function) is type(torch.abs) and (found := _DOCUMENTED.search((function.__doc__ or "")[:400])):
                yield prefix + name, found[1].replace(".", "_")


def _view_pairs() -> Iterator[tuple[str, str]]:
    """Each view has a form that copies. `index_copy` is no such form, so the tag decides and not the name."""
    for overload in STOCK_OVERLOADS:
        name, _, variant = overload.removeprefix("aten::").partition(".")
        if overload.startswith("aten::") and name.endswith("_copy"):
            function = getattr(getattr(torch.ops.aten, name), variant or "default")
            if torch.Tag.view_copy in function.tags:
                yield name, name.removesuffix("_copy")


# Workers are forked after this import, so they need not each work the table out.
_aliases()
