"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.randn(1, 2, 5, 5), [8, 8]), {}
