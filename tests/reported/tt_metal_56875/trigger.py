"""This is a call on which the bug shows."""

import torch


def arguments():
    index = torch.randn(3, 2, 2, 2, 4).argsort(-1)
    return (torch.randn(3, 4, 2, 2, 4), -1, index, torch.randn(index.shape)), {}
