"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.randn(2, 3, 4, 4), [4, 4], False), {}
