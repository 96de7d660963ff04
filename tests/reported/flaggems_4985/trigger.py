"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.randn(2, 12, 4, 4), torch.ones(12), torch.zeros(12), 2, 12, 16, 4, 1e-5), {}
