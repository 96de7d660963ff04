"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.randn(256, dtype=torch.bfloat16),), {}
