"""A package's manifest.json, in version 2.1 of Hugging Face's format, as validated records.

A field of the type `Any` holds an expression, or JSON data in which every string is one.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from opgauge.kernels.webgpu.families import expanded
from opgauge.records.kernel import Tunable
from opgauge.records.webgpu_dtypes import STORAGE

SPEC = "2.1"
_Name = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_Id = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_]*$")]
_Size = str | Annotated[int, Meta(ge=0)] | None


class _Record(Struct, kw_only=True, forbid_unknown_fields=True, rename="camel"):
    """Hugging Face's loader refuses a key that it does not know, so a misspelled one must not pass here."""


class Port(_Record, kw_only=True):
    """An input or an output. `dtype` is a dtype or a type variable, and `storage` narrows an int64."""

    dtype: str | None = None
    onnx: str | None = None
    rank: Any = None
    shape: str | list[Any] | None = None
    optional: bool = False
    layout: Literal["packed"] | None = None
    storage: str | None = None
    narrowing: Literal["checked", "saturating"] | None = None
    description: str = ""


class Argument(_Record, kw_only=True):
    """A scalar that the caller passes, which in ONNX is usually an input."""

    kind: Literal["u32", "i32", "f32", "bool", "string"]
    onnx: str | None = None
    required: bool = True
    one_of: list[str] | None = None
    description: str = ""


class Attribute(_Record, kw_only=True):
    """An attribute of the operator."""

    default: Any = msgspec.UNSET
    description: str = ""


class Constraint(_Record, kw_only=True):
    """What an attribute may be."""

    required: bool = False
    values: list[Any] | None = None


class Setting(_Record, kw_only=True):
    """A tunable's declaration."""

    default: Tunable
    description: str = ""


class Requirements(_Record, kw_only=True):
    """What a variant needs of the device."""

    features: list[str] = []
    limits: dict[str, float] = {}
    subgroup_min_size: int | None = None
    subgroup_matrix_configs: list[dict[str, Any]] = []


class Field(_Record, kw_only=True):
    """A member of a uniform struct. Without a `value` it takes the argument of its name, or else its default."""

    name: _Name
    type: Literal["u32", "i32", "f32"]
    value: Any = None
    default: Any = None
    required: bool | None = None
    internal: bool = False


class Binding(_Record, kw_only=True):
    """A shader's variable: a port (`arg`), an intermediate (`scratch`) or a uniform `struct`."""

    name: _Name | None = None
    arg: str | None = None
    scratch: str | None = None
    buffer: Literal["read-only-storage", "storage", "uniform"] | None = None
    # `$name` stands for a derived value, in both of these.
    element_type: str | None = None
    length: int | str | None = None
    struct: Annotated[list[Field], Meta(min_length=1)] | None = None
    struct_name: _Name = "Params"


class Grid(_Record, kw_only=True):
    """A pass's workgroups, by axis or as one count of workgroups or threads."""

    x: _Size = None
    y: _Size = None
    z: _Size = None
    threads: _Size = None
    workgroup_size: _Size = None
    workgroups: _Size = None

    def __post_init__(self) -> None:
        given = {name for name in self.__struct_fields__ if getattr(self, name) is not None}
        if given not in ({"threads", "workgroup_size"}, {"workgroups"}) and not {"x"} <= given <= {"x", "y", "z"}:
            raise ValueError("a dispatch has `x` with `y` and `z`, or `threads` and `workgroupSize`, or `workgroups`")


class Alias(_Record, kw_only=True):
    """Two bindings of a pass that copies one to the other, and that has nothing to do if they are one buffer."""

    input: str
    output: str


class Repeat(_Record, kw_only=True):
    """How often a group of passes runs, and the name of its counter."""

    count: str | int
    index: _Name


class Pass(_Record, kw_only=True):
    """One dispatch of a shader, or with `repeat` a group of `passes`."""

    id: str | None = None
    name: str | None = None
    shader: str = ""
    derive: dict[_Name, Any] = {}
    bindings: list[str | Binding] = []
    dispatch: Grid | None = None
    view_alias: list[Alias] = []
    repeat: Repeat | None = None
    passes: list["Pass"] = []
    # These three change no result.
    submit_after: bool = False
    profile: Any = None
    subgroup_collectives_width: int | Literal["portable"] | None = None

    def __post_init__(self) -> None:
        if not (self.passes if self.repeat else self.shader and self.bindings and self.dispatch and not self.passes):
            raise ValueError("a pass needs `shader`, `bindings` and `dispatch`, or else `repeat` and `passes`")


class Intermediate(_Record, kw_only=True):
    """A buffer that lives for one call."""

    id: str
    dtype: str
    shape: Any
    zero_init: bool = False
    description: str = ""


class Variant(_Record, kw_only=True):
    """One way to compute the operator, and the calls that it is for."""

    id: _Id
    passes: Annotated[list[Pass], Meta(min_length=1)]
    priority: float = 0
    when: list[str] = []
    demote_when: list[str] = []
    superseded_by: list[str] = []
    requires: Requirements = field(default_factory=Requirements)
    tunables: dict[_Name, Setting] = {}
    derive: dict[_Name, Any] = {}
    intermediates: list[Intermediate] = []
    description: str = ""

    def shader_passes(self) -> Iterator[Pass]:
        """Each pass once, however often it is repeated."""
        waiting = self.passes[::-1]
        while waiting:
            waiting += (each := waiting.pop()).passes[::-1]
            if each.repeat is None:
                yield each


class Manifest(_Record, kw_only=True):
    """A package's operator, its ports and its variants. The variants are in the order in which they are tried."""

    name: Annotated[str, Meta(min_length=1)]
    inputs: dict[_Name, Port]
    outputs: dict[_Name, Port]
    variants: Annotated[list[Variant], Meta(min_length=1)]
    domain: str = "ai.onnx"
    since_version: int | None = None
    conformance: Literal["internal-lowering", "legacy-default-domain"] | None = None
    args: dict[_Name, Argument] = {}
    attributes: dict[str, Attribute] = {}
    attribute_constraints: dict[str, Constraint] = {}
    type_constraints: dict[str, list[str]] = {}
    tunables: dict[_Name, Setting] = {}
    derive: dict[_Name, Any] = {}
    when: list[str] = []
    requires: Requirements = field(default_factory=Requirements)
    bindings: dict[_Name, Binding] = {}
    onnx: Any = None
    schema: Any = field(default=None, name="$schema")
    description: str = ""

    @property
    def op(self) -> str:
        return f"{self.domain}.{self.name}"

    @property
    def ports(self) -> dict[str, Port]:
        return self.outputs | self.inputs

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: each.default for name, each in self.attributes.items() if each.default is not msgspec.UNSET}

    @property
    def tunable_names(self) -> set[str]:
        return {*self.tunables, *(name for variant in self.variants for name in variant.tunables)}

    def dtypes_of(self, port: Port) -> list[str]:
        """The dtypes that a port takes."""
        return [port.dtype] if port.dtype in STORAGE else self.type_constraints.get(port.dtype or "", list(STORAGE))


def read_manifest(data: Any) -> Manifest:
    """Raises ValueError, with the cause and the place."""
    data = _without_comments(data)
    if isinstance(data, dict) and "variants" in data:
        members = msgspec.convert({"variants": data["variants"]}, _Members).variants
        data["variants"] = [{"id": f"variant_{at}"} | each for at, each in enumerate(expanded(members))]
    manifest = msgspec.convert(data, Manifest)
    manifest.variants.sort(key=lambda variant: -variant.priority)
    _check_dtypes(manifest)
    earlier: set[str] = set()
    for variant in manifest.variants:
        if variant.id in earlier:
            raise ValueError(f"two variants have the id `{variant.id}`")
        if others := [name for name in variant.superseded_by if name not in earlier]:
            raise ValueError(f"`{variant.id}` is supersededBy `{others[0]}`, which is no variant of a higher priority")
        earlier.add(variant.id)
    return manifest


class _Members(Struct):
    """A manifest's list of variants and families, before the families are expanded."""

    variants: list[dict[str, Any]]


def _without_comments(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without_comments(value) for key, value in data.items() if key != "$comment"}
    return list(map(_without_comments, data)) if isinstance(data, list) else data


def _check_dtypes(manifest: Manifest) -> None:
    named = [dtype for dtypes in manifest.type_constraints.values() for dtype in dtypes]
    named += [each.dtype for variant in manifest.variants for each in variant.intermediates]
    named += [port.storage for port in manifest.ports.values() if port.storage]
    if unknown := [dtype for dtype in named if dtype not in STORAGE]:
        raise ValueError(f"{unknown[0]!r} is not one of the dtypes {', '.join(STORAGE)}")
    for name, port in manifest.ports.items():
        dtypes = manifest.dtypes_of(port)
        is_narrowed = dtypes == ["int64"] and port.storage in ("int32", "uint32")
        if port.storage and not is_narrowed and dtypes != [port.storage]:
            raise ValueError(f"`{name}` has a `storage` that is not its dtype; only int64 can be narrowed, to 32 bits")
        if is_narrowed and name in manifest.inputs and port.narrowing is None:
            raise ValueError(f"`{name}` is narrowed, so it needs `narrowing`: checked or saturating")
        if port.layout and (dtypes != ["uint8"] or name in manifest.outputs):
            raise ValueError(f"`{name}` is packed, which only an input of uint8 can be")
