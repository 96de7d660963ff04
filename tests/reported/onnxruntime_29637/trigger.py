"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.randn(1, 2, 9, 9), [3, 3], [1, 1], [1, 1], [2, 2]), {}
