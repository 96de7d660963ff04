"""This is a call on which the bug shows."""

import torch


def arguments():
    # One masked element is chosen, and there is only one, so the right indices are unique.
    return (torch.tensor([[-3.0, torch.finfo(torch.float32).min, -7.0]]), 3), {}
