"""A pin fixes a package's variant or one of its tunables, as in `--kernels 'PACKAGE#tiled,TILE=32'`."""

import json
from collections.abc import Mapping

import msgspec
from msgspec import structs

from opgauge.kernels.webgpu.manifest import Manifest
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import PIN_MARK, Kernel, Tunable


def parse_pins(text: str, manifest: Manifest) -> tuple[str | None, dict[str, Tunable]]:
    """The variant and the tunables that the text after the mark names."""
    variant, tunables = None, {}
    for pin in filter(None, map(str.strip, text.split(","))):
        name, is_tunable, value = map(str.strip, pin.partition("="))
        known = sorted(manifest.tunable_names) if is_tunable else [each.id for each in manifest.variants]
        if name not in known:
            kind = "tunable" if is_tunable else "variant"
            raise OpgaugeError(f"{manifest.op} has no {kind} named {name!r}; it has {', '.join(known) or 'none'}")
        if is_tunable:
            tunables[name] = _value(value)
        elif variant is None:
            variant = name
        else:
            raise OpgaugeError(f"{manifest.op} runs one variant at a time, not {variant} and {name}")
    return variant, tunables


def _value(text: str) -> Tunable:
    try:
        return msgspec.json.decode(text, type=Tunable)
    except (msgspec.DecodeError, UnicodeError):
        return text


def pinned(kernel: Kernel, variant: str | None, tunables: Mapping[str, Tunable]) -> Kernel:
    """The package's kernel with these pins besides its own. Its name and its selector say so."""
    own, variant, tunables = _suffix(kernel.variant, dict(kernel.tunables)), variant or kernel.variant, dict(tunables)
    tunables = dict(sorted((dict(kernel.tunables) | tunables).items()))
    return structs.replace(
        kernel,
        name=kernel.name.removesuffix(own) + _suffix(variant, tunables),
        selector=kernel.selector.removesuffix(own) + _suffix(variant, tunables),
        variant=variant,
        tunables=tuple(tunables.items()),
    )


def _suffix(variant: str | None, tunables: Mapping[str, Tunable]) -> str:
    pins = [*filter(None, [variant]), *(f"{name}={json.dumps(value)}" for name, value in tunables.items())]
    return PIN_MARK + ",".join(pins) if pins else ""
