"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.tensor([3e8, 1e9, 7e9]), torch.pi), {}
