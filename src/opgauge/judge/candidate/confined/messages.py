"""The orders that a worker gives its confined child, and the child's replies.

A reply is not trusted. It is plain data, and its types here bound every size and number in it.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, msgpack

from opgauge.records.case import Case
from opgauge.records.definition import Definition
from opgauge.records.kernel import Kernel
from opgauge.records.timers import TimingMethod

MOST_SECONDS = 1e7

Count = Annotated[int, Meta(ge=0, le=2**62)]
Sizes = Annotated[tuple[Count, ...], Meta(max_length=64)]
Seconds = Annotated[float, Meta(ge=0, le=MOST_SECONDS)]
Name = Annotated[str, Meta(max_length=500)]
Text = Annotated[str, Meta(max_length=10_000)]
Place = Literal["stream", "thread"]
Mode = Literal["watched", "unwatched", "sample", "peak", "witnessed"]


class View(Struct, frozen=True, array_like=True):
    """How a tensor lies in its storage."""

    dtype: Name
    shape: Sizes
    strides: Sizes
    offset: Count


class Slot(Struct, frozen=True, array_like=True):
    """One input in the arena. Its storage starts `guard_bytes` after `start`, and as many guard bytes follow it."""

    start: int
    nbytes: int
    guard_bytes: int
    view: View
    # Whether its values are written only once the call has been staged.
    is_late: bool


class Arguments(Struct, frozen=True, array_like=True):
    """What one call needs besides its operator's description."""

    slots: list[Slot]
    generator_state: bytes | None


class Room(Struct, frozen=True, array_like=True):
    """The arena's size, and on a GPU the place from which it is free for outputs."""

    nbytes: int
    outputs_start: int | None


class Binding(Struct, frozen=True):
    """An operator, as the child can find it again. A definition's own case has no `args`."""

    op: str
    args: str | None
    case: Case | None


class Open(Struct, frozen=True, tag=True):
    """An order to open the device. The reply is a tensor made on it, which shows that outputs can cross."""

    device: str
    gpu: str | None
    method: TimingMethod | None
    memory_bytes: int
    room: Room


class Define(Struct, frozen=True, tag=True):
    """An order to load a definition."""

    definition: Definition


class Load(Struct, frozen=True, tag=True):
    """An order to load the kernel, for the latest definition if `is_defined`. Only the first has the kernel."""

    kernel: Kernel | None
    op: str
    is_defined: bool


class Invoke(Struct, frozen=True, kw_only=True, tag=True):
    """An order to call the kernel. Only the first for each `bound` number has the binding."""

    mode: Mode
    bound: int
    binding: Binding | None
    calls: list[Arguments] = []
    room: Room = Room(0, None)
    # On a GPU, witnessed calls are queued at once, but must not start until the arena's first word has this value.
    gate: int | None = None
    poison: int
    threads: int
    # The bound numbers that will not be used again.
    released: list[int]


class FindPatches(Struct, frozen=True, tag=True):
    """An order to say what the kernel has patched, and to undo that."""


class Proceed(Struct, frozen=True, tag=True):
    """An order to go on, after `Entering` or `Staged`."""


class Memory(Struct, frozen=True, array_like=True):
    """A block that holds outputs. `earlier` is its number in the first call, if it was there.

    It lies in the arena, or else at an address of the child's. A GPU's block is copied there if the arena has no room.
    """

    address: Count
    nbytes: Count
    place: Literal["arena", "host", "host, from the device"]
    earlier: Count | None


class Dense(Struct, frozen=True, array_like=True, tag=True):
    """A strided tensor. A call's memories are numbered after its inputs, and `start` is its storage's place in one."""

    view: View
    memory: Count
    start: Count
    nbytes: Count
    is_conjugate: bool
    is_negated: bool


class Sparse(Struct, frozen=True, array_like=True, tag=True):
    """A sparse tensor, by its coordinates and values."""

    layout: Literal["sparse_coo", "sparse_csr", "sparse_csc"]
    shape: Sizes
    indices: Dense
    values: Dense


class Shapeless(Struct, frozen=True, array_like=True, tag=True):
    """A tensor on the meta device."""

    view: View


class Opaque(Struct, frozen=True, array_like=True, tag=True):
    """Any other value, of which only its type's name crosses."""

    name: Annotated[str, Meta(pattern=r"^[\w ]{1,100}$")]


Output = Dense | Sparse | Shapeless | Opaque | bool | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | float | None


class Returned(Struct, frozen=True, array_like=True):
    """What one call left behind. `moved` has the inputs whose shape, dtype or storage it changed."""

    outputs: Annotated[list[Output], Meta(max_length=2**16)]
    memories: Annotated[list[Memory], Meta(max_length=2**16)]
    moved: dict[Count, Dense]
    generator_state: bytes | None


class Stock(Struct, frozen=True, array_like=True):
    """The fields of a `StockWork`."""

    share: Annotated[float, Meta(ge=0, le=1)]
    operators: Annotated[tuple[Name, ...], Meta(max_length=1000)]
    is_fallback: bool


class Done(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    """A reply that the order was carried out. The other fields are those of an `Observation` or a `Reading`."""

    calls: list[Returned] = []
    seconds: Seconds = 0.0
    host_s: Seconds | None = None
    counts: bool = True
    caveat: Text | None = None
    peak_bytes: Count | None = None
    delegated_to: Name | None = None
    stock: Stock | None = None
    late_work: Place | None = None
    left_running: Place | None = None
    overran: bool = False


class Failed(Struct, frozen=True, tag=True):
    """A reply that the order ended in an exception."""

    kind: Literal["raised", "declined", "out of memory", "exit", "interrupt", "patched", "unmet need", "device fault"]
    message: Text
    stock: Stock | None = None


class Entering(Struct, frozen=True, tag=True):
    """A request for the device, before the kernel's module is built or its autotuner runs."""

    is_tuning: bool


class Staged(Struct, frozen=True, tag=True):
    """A reply that witnessed calls are ready to start."""


Order = Open | Define | Load | Invoke | FindPatches | Proceed
Reply = Done | Failed | Entering | Staged

encode = msgpack.encode
decode_order = msgpack.Decoder(Order).decode
decode_reply = msgpack.Decoder(Reply).decode
