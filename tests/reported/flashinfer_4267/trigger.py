"""This is a call on which the bug shows."""

import torch


def arguments():
    q = torch.full((1, 1, 4, 64), 64.0, dtype=torch.bfloat16)
    return (q, -q, torch.ones_like(q)), {}
