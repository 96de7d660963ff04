"""A distribution says what values a tensor holds without listing them, as in `T([9], f32, dist=['uniform', 1, 2])`."""

import math
from typing import Any

# A name, and then its numbers.
Distribution = tuple[Any, ...]

# The numbers that each one takes. A cycle takes any count of them.
PARAMETERS = {
    "normal": ("mean",),
    "uniform": ("low", "high"),
    "randint": ("low", "high"),
    "linspace": ("start", "end"),
    "modular": ("step", "start", "modulus"),
    "cycle": None,
}
# These give the same values whatever the seed.
PATTERNS = ("linspace", "modular", "cycle")
_LARGEST_WHOLE = 2**62


def checked_distribution(given: Any) -> Distribution:
    """Returns it with each number in one spelling. Raises ValueError, with the cause, if it is no distribution."""
    if type(given) is not list or not given or not isinstance(given[0], str) or given[0] not in PARAMETERS:
        raise ValueError(f"a dist must be a list that starts with one of {', '.join(map(repr, PARAMETERS))}")
    name, *numbers = given
    wanted = PARAMETERS[name]
    if len(numbers) != (len(wanted) if wanted else max(len(numbers), 1)) or {*map(type, numbers)} - {int, float, bool}:
        raise ValueError(f"the dist {name!r} takes {', '.join(wanted or ['one or more numbers'])}")
    if name == "cycle":
        return (name, *numbers)
    is_whole = name in ("randint", "modular")
    if not all(
        abs(each) <= _LARGEST_WHOLE and each == int(each) if is_whole else abs(each) < 1e300 for each in numbers
    ):
        raise ValueError(f"the dist {name!r} takes {'whole numbers up to 2^62' if is_whole else 'finite numbers'}")
    if name in ("uniform", "randint") and numbers[0] >= numbers[1]:
        raise ValueError(f"the dist {name!r} needs its low to be less than its high")
    if name == "modular" and not 0 < numbers[2] <= 2**31:
        raise ValueError("the dist 'modular' needs a modulus from 1 to 2^31")
    return (name, *map(int if is_whole else float, numbers))


def pattern_values(pattern: Distribution, count: int) -> list[int | float]:
    """Lists the first values of a pattern. It is slow, so it is only for small tensors."""
    match pattern:
        case ("linspace", start, end):
            return [start + (end - start) * (i / max(count - 1, 1)) for i in range(count)]
        case ("modular", step, start, modulus):
            return [(start + i * step) % modulus for i in range(count)]
    return list(pattern[1:] * math.ceil(count / (len(pattern) - 1)))[:count]
