"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.randn(4, 3, 5, 5), torch.ones(3), torch.zeros(3), torch.randn(3), torch.ones(3), True, 0.1, 1e-5), {}
