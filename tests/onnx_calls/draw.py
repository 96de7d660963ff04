"""The seeded choices that a generated call is made from."""

import random

from opgauge.cases.readers.onnx_schemas import is_contrib
from opgauge.records.argument_text import tensor_spec
from opgauge.records.arguments import OPSET, OUTPUT_COUNT, STANDARD, Arguments, TensorSpec

GENERATORS = {}
_DTYPES = {
    "float": "f32",
    "float16": "f16",
    "double": "f64",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
    "bool": "b8",
}


def generates(names, domain=STANDARD):
    """Registers a function that makes one call's arguments from a Draw."""

    def register(function):
        GENERATORS.update({domain + name: function for name in names.split()})
        return function

    return register


class Draw(random.Random):
    """A random generator that knows one version of an operator, and has chosen a dtype that it allows."""

    def __init__(self, schema, seed):
        super().__init__(seed)
        self.schema, self.op, self.opset = schema, schema.name, schema.since_version
        kinds = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        allowed = kinds.get(schema.inputs[0].type_str, [schema.inputs[0].type_str])
        dtypes = [short for name, short in _DTYPES.items() if f"tensor({name})" in allowed] or ["f32"]
        self.dtype = dtypes[0] if self.random() < 0.6 else self.choice(dtypes)

    def one(self, *options):
        return self.choice(options)

    def maybe(self, *options):
        """None leaves an attribute or an input out, so that its default is tested too."""
        return self.choice([None, *options])

    def flag(self):
        return self.maybe(0, 1, 1)

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def shape(self, least=1, most=4):
        return self.ints(self.randint(least, most), 1, 5)

    def broadcasting_to(self, shape):
        return [self.one(size, size, 1) for size in shape[self.randint(0, len(shape)) :]]

    def axis(self, rank):
        """Axes may be negative from opset 11 on."""
        return self.randrange(-rank if self.opset >= 11 or is_contrib(self.schema) else 0, rank)

    def axes(self, rank, count=None):
        chosen = self.sample(range(rank), self.randint(1, rank) if count is None else count)
        return [axis - rank * (self.opset >= 11 and self.one(0, 1)) for axis in chosen]

    def has(self, name):
        return name in self.schema.attributes or any(each.name == name for each in self.schema.inputs)

    def tensor(self, shape, dtype=None, values=None, scale=None):
        return tensor_spec(list(shape), dtype or self.dtype, values=values, scale=scale)

    def scalar(self, value, dtype=None):
        return self.tensor([], dtype, [value])

    def call(self, *inputs, outputs=None, **named):
        """Makes each of `named` an attribute or an input, whichever it is in this version, or else drops it."""
        positional, keyword = list(inputs), {}
        places = {formal.name: place for place, formal in enumerate(self.schema.inputs)}
        for name, value in named.items():
            if value is not None and name in self.schema.attributes:
                keyword[name] = value
            elif value is not None and name in places:
                positional += [None] * (places[name] + 1 - len(positional))
                positional[places[name]] = value if isinstance(value, TensorSpec) else self._spelled_out(value)
        while positional[-1] is None:
            positional.pop()
        keyword |= {OUTPUT_COUNT: min(outputs, self.schema.max_output)} if outputs else {}
        return Arguments(positional, keyword | ({} if is_contrib(self.schema) else {OPSET: self.opset}))

    def _spelled_out(self, value):
        values, shape = (value, [len(value)]) if isinstance(value, list) else ([value], [])
        return self.tensor(shape, "f32" if any(isinstance(each, float) for each in values) else "i64", values)

    def window(self, rank):
        """Returns the attributes of a convolution or a pool. A pad is always smaller than the kernel."""
        kernel, auto_pad = self.ints(rank, 1, 3), self.maybe(None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        pads = [self.randrange(size) for size in kernel * 2] if auto_pad in (None, "NOTSET") else None
        return {
            "kernel_shape": kernel,
            "auto_pad": auto_pad,
            "pads": self.maybe(pads, pads),
            "strides": self.maybe(self.ints(rank, 1, 3), self.ints(rank, 1, 2)),
            "dilations": self.maybe(self.ints(rank, 1, 2)),
        }

    def quantisation(self, dtype, count=None, scale=0.02):
        """Returns a scale and a zero point, for a whole tensor or for each of `count` channels."""
        shape, middle = [] if count is None else [count], 128 if dtype == "u8" else 0
        scales = [round(scale * self.uniform(0.5, 2), 6) for _ in range(count or 1)]
        zeros = [self.randint(middle - 5, middle + 5)] * (count or 1)
        return self.tensor(shape, "f32", scales), self.tensor(shape, dtype, zeros)
