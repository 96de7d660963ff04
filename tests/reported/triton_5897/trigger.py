"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.tensor([True, False, True, True]), 0), {}
