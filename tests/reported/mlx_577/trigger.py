"""This is a call on which the bug shows."""

import torch


def arguments():
    x = torch.randn(4, 8)
    x[2, 5] = torch.nan
    return (x, [0]), {}
