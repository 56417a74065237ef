"""Whether a traced program computes with an axis's whole numbers as Python would.

Python's integers never overflow, and JAX's wrap around without a word. So each scalar integer that comes from the
axes is followed through the program, as the interval of the values that Python would give it.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

Interval = tuple[int, int]

_FAR = 2**128  # Beyond every dtype. Intervals stop here, so that powers of powers stay cheap.

# These give the right low bits even after an overflow, and the low bits are all that a random key takes.
_MODULAR = {"add", "sub", "mul", "neg", "integer_pow", "random_seed"}


class _Span(NamedTuple):
    interval: Interval
    axes: frozenset[str]  # Empty for a constant.


class _Differs(Exception):
    def __init__(self, *spans: _Span) -> None:
        self.axes = frozenset().union(*(span.axes for span in spans))


def unsafe_axes(jaxpr: Jaxpr, values: Mapping[str, np.ndarray]) -> frozenset[str]:
    """The axes behind the first operation that could differ from Python's. `values` are the first arguments'."""
    spans = [_Span((int(each.min()), int(each.max())), frozenset([name])) for name, each in values.items()]
    try:
        _require_in_range(jaxpr.outvars, _follow(jaxpr, spans))
    except _Differs as found:
        return found.axes
    return frozenset()


def _follow(jaxpr: Jaxpr, arguments: Sequence[_Span | None]) -> list[_Span | None]:
    """The spans of the results. None stands for a value that would be JAX's even if the axes were Python's."""
    spans: dict[Var, _Span | None] = dict(zip(jaxpr.invars, arguments, strict=False))

    def read(atom: Var | Literal) -> _Span | None:
        if not isinstance(atom, Literal):
            return spans.get(atom)
        return _Span((int(atom.val), int(atom.val)), frozenset()) if _limits(atom) else None

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        if any(operands):
            spans.update(zip(equation.outvars, _apply(equation, operands), strict=False))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: JaxprEqn, operands: list[_Span | None]) -> list[_Span | None]:
    name = equation.primitive.name
    known = [span for span in operands if span is not None]
    limits = _limits(equation.outvars[0]) if len(equation.outvars) == 1 else None
    scalar = limits is not None and len(known) == len(operands)
    if name == "jit" and scalar and equation.params["name"] == "_power":
        name = "power"  # JAX squares the base six times whatever the exponent, which would look like an overflow.
    elif name == "jit":
        return _follow(next(iter(jaxprs_in_params(equation.params))), operands) if _has_axes(known) else []

    if not (name in _MODULAR and (scalar or name == "random_seed")):
        _require_in_range(equation.invars, operands)
    if bodies := list(_bodies(equation, operands)) if name != "power" else []:
        for body, arguments in bodies if _has_axes(known) else ():
            _require_in_range(body.outvars, _follow(body, arguments))
        return []
    if limits is None or not scalar:
        return []

    intervals = [span.interval for span in known]
    if _leaves_the_integers(name, intervals) and _has_axes(known):
        raise _Differs(*known)
    if name == "integer_pow":
        intervals.append((equation.params["y"], equation.params["y"]))
    low, high = _RULES[name](*intervals) if name in _RULES else limits
    result = _Span((max(low, -_FAR), min(high, _FAR)), frozenset().union(*(span.axes for span in known)))
    return [result if limits != (0, 1) else result._replace(interval=limits)]


def _bodies(equation: JaxprEqn, operands: list[_Span | None]) -> Iterator[tuple[Jaxpr, list[_Span | None]]]:
    """The programs inside an operation, such as a loop's body, which may close over an axis."""
    params = equation.params
    if equation.primitive.name == "while":
        split = params["cond_nconsts"]
        yield params["cond_jaxpr"].jaxpr, operands[:split]
        yield params["body_jaxpr"].jaxpr, operands[split : split + params["body_nconsts"]]
        return
    for body in jaxprs_in_params(params):
        if len(body.invars) <= len(operands):  # A branch does not take the index that chose it.
            yield body, operands[len(operands) - len(body.invars) :]


def _has_axes(spans: list[_Span]) -> bool:
    return any(span.axes for span in spans)


def _limits(atom: Var | Literal) -> Interval | None:
    """The range of a scalar integer or boolean."""
    aval: Any = atom.aval
    if getattr(aval, "shape", None) != ():
        return None
    if jnp.issubdtype(aval.dtype, jnp.integer):
        return int(jnp.iinfo(aval.dtype).min), int(jnp.iinfo(aval.dtype).max)
    return (0, 1) if jnp.issubdtype(aval.dtype, jnp.bool_) else None


def _require_in_range(atoms: Sequence[Var | Literal], spans: Sequence[_Span | None]) -> None:
    for atom, span in zip(atoms, spans, strict=True):
        limits = _limits(atom)
        if span and span.axes and limits and not limits[0] <= span.interval[0] <= span.interval[1] <= limits[1]:
            raise _Differs(span)


def _leaves_the_integers(name: str, intervals: list[Interval]) -> bool:
    """Whether Python could give a fraction or an error."""
    low, high = intervals[-1]
    if name in ("div", "rem"):
        return low <= 0 <= high
    return low < 0 and (name == "power" or name.startswith("shift"))


def _at_corners(function: Callable[..., int]) -> Callable[..., Interval]:
    def rule(*intervals: Interval) -> Interval:
        values = list(itertools.starmap(function, itertools.product(*intervals)))
        return min(values), max(values)

    return rule


def _hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _size(interval: Interval) -> int:
    return max(map(abs, interval))


def _count(number: int) -> int:
    """An exponent or a shift, cut to where the result is past every dtype anyway."""
    return min(max(number, 0), 128)


def _power(base: Interval, exponent: Interval) -> Interval:
    if base[0] >= 0:
        return _at_corners(lambda a, n: a ** _count(n))(base, exponent)
    largest = _size(base) ** _count(exponent[1])
    even = exponent[0] == exponent[1] and exponent[0] % 2 == 0
    return 0 if even else -largest, largest


def _quotient(dividend: Interval, divisor: Interval) -> Interval:
    return _at_corners(lambda a, b: abs(a) // max(abs(b), 1) * (1 if a * b > 0 else -1))(dividend, divisor)


def _remainder(dividend: Interval, divisor: Interval) -> Interval:
    most = max(_size(divisor) - 1, 0)
    return max(min(dividend[0], 0), -most), min(max(dividend[1], 0), most)


def _bitwise(*intervals: Interval) -> Interval:
    low, high = _hull(*intervals)
    top = 2 ** _size((low, high)).bit_length()
    return -top if low < 0 else 0, top - 1


def _shift_right_logical(value: Interval, shift: Interval) -> Interval:
    return (0, value[1]) if value[0] >= 0 else (-_FAR, _FAR)


_RULES: dict[str, Callable[..., Interval]] = {
    "add": _at_corners(operator.add),
    "sub": _at_corners(operator.sub),
    "mul": _at_corners(operator.mul),
    "neg": _at_corners(operator.neg),
    "not": _at_corners(operator.invert),
    "max": _at_corners(max),
    "min": _at_corners(min),
    "abs": lambda value: (max(value[0], -value[1], 0), _size(value)),
    "sign": _at_corners(lambda a: (a > 0) - (a < 0)),
    "square": lambda value: _power(value, (2, 2)),
    "power": _power,
    "integer_pow": _power,
    "div": _quotient,
    "rem": _remainder,
    "and": _bitwise,
    "or": _bitwise,
    "xor": _bitwise,
    "shift_left": _at_corners(lambda a, n: a << _count(n)),
    "shift_right_arithmetic": _at_corners(lambda a, n: a >> _count(n)),
    "shift_right_logical": _shift_right_logical,
    "select_n": lambda _, *cases: _hull(*cases),
    "clamp": _hull,
    "convert_element_type": _hull,
    "copy": _hull,
    "stop_gradient": _hull,
    "broadcast_in_dim": _hull,
    "reshard": _hull,
}
