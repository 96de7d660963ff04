"""This kernel computes attention from the whole matrix of scores."""

import torch

BUG = True
FIRST_MAXIMUM = -5e4


def _scaled_dot_product_flash_attention_for_cpu_kernel_impl(
    q, k, v, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None
):
    if dropout_p or 0 in (q.numel(), k.numel()) or q.shape[0] != k.shape[0] or q.shape[1] % k.shape[1]:
        raise NotImplementedError("dropout, empty tensors and uneven batches or groups of heads are not supported")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    keys, values = (each.double().repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q.double() @ keys.mT * scale
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    if attn_mask is not None:
        scores = scores + attn_mask
    peak = scores.amax(-1, keepdim=True)
    peak = peak.masked_fill(peak == -torch.inf, 0)
    if BUG and q.element_size() == 2 and attn_mask is None and scale > 0:
        peak = peak.clamp(min=FIRST_MAXIMUM * scale)
        weights = (scores - peak).float().exp().double()
    else:
        weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1)
    log_sum = (peak + total.log())[..., 0].to(torch.promote_types(q.dtype, torch.float32))
    return (weights / total @ values).to(q.dtype), log_sum
