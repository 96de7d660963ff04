"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.randn(8, 4, dtype=torch.bfloat16).T, torch.randn(8, 6, dtype=torch.bfloat16)), {}
