"""A call to an op, in the one form that every adapter and the compiled library take."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from wkvlab.core.registry import ALL_OPS, OPS, Op, find_op

Array: TypeAlias = Any
"""A NumPy array, a torch tensor or a JAX array."""

Indices: TypeAlias = Any
"""Integers or booleans: an array of any kind, or a list."""

Decay: TypeAlias = Literal["raw", "log", "factor", "sigmoid"]

Precision: TypeAlias = Literal["default", "high"]

INDEX_NAMES = ("cu_seqlens", "state_map", "mask")
"""Those of the sequence ops."""


class Options(NamedTuple):
    decay: str | None
    scale: float
    inplace: bool
    out_dtype: str | None
    kernel: str
    settings: tuple[Any, ...] = ()  # in the order of the op's table

    def on_kernel(self, kernel: str) -> "Options":
        decay, scale, inplace, out_dtype, _, settings = self  # `_replace` takes thrice as long
        return Options(decay, scale, inplace, out_dtype, kernel, settings)


class Request(NamedTuple):
    op: str
    inputs: tuple[Array, ...]  # in the order of the op's table, None where absent
    indices: tuple[Indices, ...]  # likewise
    options: Options

    def on_kernel(self, kernel: str) -> "Request":
        return Request(self.op, self.inputs, self.indices, self.options.on_kernel(kernel))

    def wanting(self, gradients: Sequence[bool]) -> "Request":
        """Leaves out the gradients of the other inputs, if the op's kernels can."""
        return Request(
            self.op, self.inputs, self.indices, wanting(self.op, self.options, gradients)
        )


def named_settings(op: str, options: Options) -> dict[str, Any]:
    defaults = ALL_OPS[op].settings
    return {**defaults, **dict(zip(defaults, options.settings, strict=False))}


def wanting(op: str, options: Options, gradients: Sequence[bool]) -> Options:
    if "frozen" not in ALL_OPS[op].settings:
        return options
    frozen = sum(1 << i for i in range(len(ALL_OPS[op].inputs)) if not gradients[i])
    return options._replace(settings=(*options.settings[:-1], frozen))


def differentiated(op: str, options: Options, inputs: Sequence[Array | None]) -> list[bool]:
    """For each input, whether the backward pass gives it a gradient."""
    frozen = named_settings(op, options).get("frozen", 0)
    return [x is not None and not frozen >> i & 1 for i, x in enumerate(inputs)]


def present_outputs(op: str, inputs: Sequence[Array | None]) -> list[bool]:
    """An optional output exists where the input that it is like is given."""
    table = ALL_OPS[op]
    absent = [field.name for field, x in zip(table.inputs, inputs, strict=True) if x is None]
    return [not (field.optional and field.like in absent) for field in table.outputs]


def dtype_name(dtype: Any) -> str:
    """The NumPy name of a dtype given by name or as an object of NumPy, torch or JAX."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype).name)


# Each setting's place, and the type that needs no checking. A decoding step is short enough to
# notice the difference. A whole number is always checked, for its size.
_READY_TYPES = {
    name: tuple(
        (i, None if isinstance(default, int) else type(default))
        for i, (setting, default) in enumerate(op.settings.items())
        if setting != "frozen"
    )
    for name, op in ALL_OPS.items()
}
_CAN_FREEZE = {name: "frozen" in op.settings for name, op in ALL_OPS.items()}


def _needs_decay(op: str, given: Any) -> bool:
    """Where `w` is optional, it is the library that sees whether there is one."""
    table = ALL_OPS[op]
    has_optional_w = any(field.name == "w" and field.optional for field in table.inputs)
    return table.takes_decay and not (given is None and has_optional_w)


def make_options(
    op: str,
    decay: str | None,
    scale: float,
    inplace: bool,
    out_dtype: Any,
    kernel: str,
    *values: Any,
) -> Options:
    """Checks the Python types of the options. The compiled library checks their values.

    `values` are the op's settings in its table's order, but for "frozen".
    """
    if type(scale) is not float:
        if not isinstance(scale, numbers.Real):
            raise TypeError(f"{op}: scale must be a plain number, got {type(scale).__name__}")
        scale = float(scale)
    if inplace is not False and inplace is not True:
        if not isinstance(inplace, (numbers.Integral, np.bool_)):
            raise ValueError(f"{op}: inplace must be True or False, got {inplace!r}")
        inplace = bool(inplace)
    if not isinstance(decay, str) and _needs_decay(op, decay):
        *forms, last = map(repr, get_args(Decay))
        raise ValueError(f"{op}: decay must be {', '.join(forms)} or {last}, got {decay!r}")
    if not isinstance(kernel, str):
        raise ValueError(f"{op}: kernel must be a name such as 'auto', got {kernel!r}")
    if out_dtype is not None:
        try:
            out_dtype = dtype_name(out_dtype)
        except TypeError:
            raise TypeError(f"{op}: out_dtype must be a dtype, got {out_dtype!r}") from None
    for i, ready in _READY_TYPES[op]:
        if type(values[i]) is not ready:
            values = _checked_settings(op, values)
            break
    if _CAN_FREEZE[op]:
        values = (*values, 0)
    return Options(decay, scale, inplace, out_dtype, kernel, values)


def _checked_settings(op: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
    # The compilers of torch 2.6 and 2.9 cannot follow a zip of unequal lengths.
    pairs = zip(list(ALL_OPS[op].settings.items())[: len(values)], values, strict=True)
    return tuple([_setting(op, name, default, x) for (name, default), x in pairs])


def _setting(op: str, name: str, default: Any, value: Any) -> Any:
    if isinstance(default, str):
        return value if isinstance(value, str) else repr(value)
    if isinstance(default, float):
        if not isinstance(value, numbers.Real):
            raise ValueError(f"{op}: {name} must be a plain number, got {value!r}")
        return float(value)
    if isinstance(value, (tuple, list)) and len(value) == 1:  # as torch's modules keep them
        value = value[0]
    if not isinstance(value, (numbers.Integral, np.bool_)):
        raise ValueError(f"{op}: {name} must be a whole number, got {value!r}")
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{op}: {name} must fit in 64 bits, got {value}")
    return int(value)


def plain_options(op: str, kernel: str, *values: Any) -> Options:
    """The options of an op that is not a sequence op, from its settings in the table's order."""
    return make_options(op, None, 1.0, False, None, kernel, *values)


def arguments_of(
    among: dict[str, Op], function: Callable[..., Any], args: Any, keywords: Any
) -> tuple[Op, dict[str, Any]]:
    """The table of `function`, and every argument of a call to it by name."""
    if not callable(function):
        raise TypeError(f"expected an op such as wkvlab.wkv7, got {function!r}")
    op = find_op(function, among)
    if function is not op.function:  # what a wrapper adds would be left out
        raise ValueError(f"op must be wkvlab.{op.name} itself, got another function of that name")
    try:
        bound = inspect.signature(function).bind(*args, **keywords)
    except TypeError as error:
        raise TypeError(f"{op.name}: {error}") from None
    bound.apply_defaults()
    return op, bound.arguments


def request_of(op: Op, given: dict[str, Any]) -> Request:
    if op.form:
        return op.form.request(**given)  # type: ignore[no-any-return]
    options = make_options(
        op.name,
        given.get("decay"),
        given.get("scale", 1.0),
        given.get("inplace", False),
        given.get("out_dtype"),
        given["kernel"],
        *(given[name] for name in op.settings if name != "frozen"),
    )
    inputs = tuple(given[field.name] for field in op.inputs)
    return Request(op.name, inputs, tuple(map(given.get, op.index_names)), options)


def bind(function: Callable[..., Any], *args: Any, **keywords: Any) -> Request:
    """The request that `function(*args, **keywords)` would make, for a sequence op."""
    return request_of(*arguments_of(OPS, function, args, keywords))
