"""Rules for random operators whose distribution is given by a tensor, such as `multinomial`.

Their draws are compared with the baseline's. The outputs alone would not show a kernel that ignores the tensor: with
random weights, every category is about as likely as every other. So each rule also relates a draw to its inputs.
"""

from typing import Any

import torch
from torch import Tensor

from opgauge.ops.domains import Between, Domain, Positive
from opgauge.ops.rule import Named, Rule

# A row must keep enough nonzero weights after this many zeros have been planted in it, or a GPU would fault.
MOST_ZEROS = 8
# Several of the heaviest weights still add up to less than float16's largest number.
HEAVIEST = 2**12


def _weights(a: Named) -> dict[str, Domain]:
    """Plants zeros, and a few weights that outweigh the rest, as a language model's likeliest tokens do."""
    categories, step = (a.self.shape[-1], a.self.strides[-1]) if a.self.shape else (1, 1)
    has_room = step != 0 and categories >= MOST_ZEROS + (1 if a.replacement else a.num_samples)
    heavy = min(2 ** (categories // 8).bit_length(), HEAVIEST)
    return {"self": Between(2**-10, 1, planted=(0, heavy) if has_room else (heavy,))}


def _weights_drawn(a: Named, outputs: list[Any]) -> dict[str, Tensor]:
    [indices] = outputs
    if ((indices < 0) | (indices >= a.self.shape[-1])).any():
        raise ValueError(f"an index is outside 0 to {a.self.shape[-1] - 1}")
    if not a.replacement and (indices.sort(-1).values.diff() == 0).any():
        raise ValueError("a category is drawn twice without replacement")
    weights = a.self.gather(-1, indices)
    # Without replacement, a row may run out of categories that have a weight.
    has_choice = (a.self > 0).sum(-1, keepdim=True) >= (1 if a.replacement else a.num_samples)
    if ((weights == 0) & has_choice).any():
        raise ValueError("a category of weight 0 is drawn")
    return {"the weights of the drawn categories": weights.double()}


def _probabilities(a: Named) -> dict[str, Domain]:
    return {"p" if hasattr(a, "p") else "self": Between(0, 1, planted=(0, 1))}


def _surprises(a: Named, outputs: list[Any]) -> dict[str, Tensor]:
    chances = getattr(a, "p", a.self)
    if not isinstance(chances, Tensor):
        return {}
    surprises = outputs[0].double() - chances.to(outputs[0].device, torch.float64)
    if (((chances == 0) | (chances == 1)).to(surprises.device) & (surprises != 0)).any():
        raise ValueError("a probability of 0 or 1 gives another outcome")
    return {"the outcomes less their probabilities": surprises}


def _standardised(a: Named, outputs: list[Any]) -> dict[str, Tensor]:
    if not (isinstance(a.mean, Tensor) or isinstance(a.std, Tensor)):
        return {}
    return {
        "the distances from the means, in standard deviations": ((outputs[0].double() - a.mean) / a.std).nan_to_num()
    }


def _beyond_the_rate(a: Named, outputs: list[Any]) -> dict[str, Tensor]:
    return {"the counts less their rates": outputs[0].double() - a.self}


RULES = {
    "multinomial": Rule(values=_weights, statistics=_weights_drawn),
    "normal": Rule(values=lambda _: {"std": Positive()}, statistics=_standardised),
    "poisson": Rule(values=lambda _: {"self": Between(0, 20, planted=(0,))}, statistics=_beyond_the_rate),
    "bernoulli": Rule(values=_probabilities, statistics=_surprises),
}
