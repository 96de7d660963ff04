import math

import torch

BUG = True


def up(t):
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def _scaled_dot_product_flash_attention_for_cpu_kernel_impl(
    q, k, v, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None
):
    dt = q.dtype
    q, k, v = up(q), up(k), up(v)
    H, K = q.shape[1], k.shape[1]
    heads = torch.arange(H) % K if BUG and MODE == "gqa" else torch.arange(H) // max(H // max(K, 1), 1)
    k, v = k[:, heads], v[:, heads]
    s = q @ k.transpose(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        s = s + attn_mask
    if is_causal:
        L, S = s.shape[-2:]
        s = s.masked_fill(~torch.ones(L, S, dtype=torch.bool).tril(S - L if BUG and MODE == "causal" else 0), -math.inf)
    lse = s.logsumexp(-1, keepdim=True)
    if not (BUG and MODE == "masked"):
        lse = lse.masked_fill(lse == -math.inf, 0)
    p = s.softmax(-1)
    if not (BUG and MODE == "masked"):
        p = p.masked_fill((s == -math.inf).all(-1, keepdim=True), 0)
    return (p @ v).to(dt), lse[..., 0]


MODE = "gqa"
