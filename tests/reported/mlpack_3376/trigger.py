"""This is a call on which the bug shows."""

import torch


def arguments():
    grad, x, weight = torch.randn(1, 4, 6, 7), torch.randn(1, 2, 8, 8), torch.randn(4, 2, 3, 2)
    return (grad, x, weight, [4], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, True, True]), {}
