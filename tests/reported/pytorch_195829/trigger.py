"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.randn(4, 32) + 1e7, 1, False), {}
