"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.randn(1, 2, 3, 3), [3, 3], [1, 2, 6, 6], 0.5, 0.5), {}
