"""The cases before the wanted one are run on the meta device, whose answers are remembered."""

import torch

from opgauge.definitions.skipping import Skipping


def shapes(skipping, rows):
    with torch.device("meta"), skipping:
        x = torch.randn(rows, 6).normal_().requires_grad_()
        made = [x.T * 2, x.sum(1), x.sum(1, keepdim=True), x.half() + 1, x.long() * 2, x.long() * 2.0, *x.chunk(2, 1)]
        made.append(torch.zeros(rows).unsqueeze_(0))
        return [(each.dtype, each.shape, each.stride(), each.is_meta) for each in made]


def test_a_remembered_answer_is_the_one_that_pytorch_gives():
    skipping = Skipping()
    for rows in (4, 4, 5, 4):
        assert shapes(skipping, rows) == shapes(torch.device("meta"), rows)


def test_pytorch_is_asked_only_once():
    asked = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            asked.append(func)
            return func(*args, **kwargs or {})

    with torch.device("meta"), Counting(), Skipping():
        for _ in range(3):
            torch.randn(4, 6) * 2
    assert asked.count(torch.randn) == 1
