"""An alternative is a package with a variant or a setting of its tunables that its manifest would not choose.

Whether one applies to a case depends on the device, so a run plans them all, and a worker drops those that do not.
"""

import itertools
import logging
import math
from functools import lru_cache

from msgspec import structs

from opgauge.kernels.webgpu.package import package_of
from opgauge.kernels.webgpu.pins import pinned
from opgauge.records.case import TunableSpace
from opgauge.records.kernel import Kernel, Kind, Tunable

log = logging.getLogger(__name__)

MOST_COMBINATIONS = 256


@lru_cache(maxsize=256)
def alternatives(kernel: Kernel, space: TunableSpace, *, all_variants: bool) -> list[Kernel]:
    """The kernel with each other setting of the space, and with `all_variants` also as each of its variants."""
    if kernel.kind is not Kind.PACKAGE or kernel.snapshot is None:
        return []
    manifest = package_of(kernel.snapshot).manifest
    variants = [None, *(each.id for each in manifest.variants if all_variants and kernel.variant is None)]
    # A variant's own default may differ from the manifest's, and then the manifest's is a change.
    overridden = {name for variant in manifest.variants for name in variant.tunables}
    usual = {name: each.default for name, each in manifest.tunables.items() if name not in overridden}
    free = manifest.tunable_names - dict(kernel.tunables).keys()
    changes = [[(name, each) for each in values if each != usual.get(name)] for name, values in space if name in free]
    _, *others = itertools.product(variants, _settings(kernel, changes))
    return [structs.replace(pinned(kernel, variant, setting), is_alternative=True) for variant, setting in others]


def _settings(kernel: Kernel, changes: list[list[tuple[str, Tunable]]]) -> list[dict[str, Tunable]]:
    """The first changes nothing."""
    if math.prod(len(own) + 1 for own in changes) <= MOST_COMBINATIONS:
        return [dict(filter(None, chosen)) for chosen in itertools.product(*([None, *own] for own in changes))]
    singly = [{name: value} for own in changes for name, value in own]
    more = f", and only the first {MOST_COMBINATIONS} values are tried" if len(singly) > MOST_COMBINATIONS else ""
    log.warning(
        "%s: a tunableSpace has more than %d combinations, so one tunable is changed at a time%s",
        *(kernel.name, MOST_COMBINATIONS, more),
    )
    return [{}, *singly[:MOST_COMBINATIONS]]
