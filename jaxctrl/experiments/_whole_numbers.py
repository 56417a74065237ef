"""Whether a traced program computes with an axis's whole numbers as Python would.

Python's integers never overflow, and JAX's wrap around without a word. So each scalar integer that
comes from the axes is followed through the program, as the interval of the values that Python would
give it.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

Interval = tuple[int, int]

_FAR = (
    2**128
)  # Beyond every dtype. A larger number counts as unknown, so that powers of powers stay cheap.

_UNKNOWN = (-_FAR, _FAR)
_FEW = 64  # An axis of up to this many values can be followed one value at a time.

# These give the right low bits even after an overflow, so their result is right if it is in range
# again.
_MODULAR = {"add", "sub", "mul", "neg", "integer_pow", "select_n"}


class _Span(NamedTuple):
    interval: Interval
    axes: frozenset[str]  # Empty for a constant.


class _Differs(Exception):
    def __init__(self, *spans: _Span) -> None:
        self.axes = frozenset().union(*(span.axes for span in spans))


def unsafe_axes(jaxpr: Jaxpr, values: Mapping[str, np.ndarray]) -> frozenset[str]:
    """The axes behind an operation that could differ from Python's.

    `values` are the first arguments'.
    """
    spans = [
        _Span((int(each.min()), int(each.max())), frozenset([name]))
        for name, each in values.items()
    ]
    try:
        _require_in_range(jaxpr.outvars, _follow(jaxpr, spans))
    except _Differs as found:
        # Intervals overstate, above all for a power, but that of a single value is exact.
        name = next((name for name in sorted(found.axes) if 1 < len(values[name]) <= _FEW), None)
        if name is None:
            return found.axes
        each = (unsafe_axes(jaxpr, {**values, name: value[None]}) for value in values[name])
        return next(filter(None, each), frozenset())
    return frozenset()


def _follow(jaxpr: Jaxpr, arguments: Sequence[_Span | None]) -> list[_Span | None]:
    """The spans of the results.

    None stands for a value that would be JAX's even if the axes were Python's.
    """
    spans: dict[Var, _Span | None] = dict(zip(jaxpr.invars, arguments, strict=False))

    def read(atom: Var | Literal) -> _Span | None:
        return _constant(atom) if isinstance(atom, Literal) else spans.get(atom)

    for previous, equation in zip([None, *jaxpr.eqns], jaxpr.eqns, strict=False):
        operands = [read(atom) for atom in equation.invars]
        if previous and (previous.primitive.name, equation.primitive.name) == (
            "mul",
            "shift_right_logical",
        ):
            _check_power(read(previous.outvars[0]), operands[0])
        if any(operands):
            spans.update(zip(equation.outvars, _apply(equation, operands), strict=False))
    return [read(atom) for atom in jaxpr.outvars]


def _constant(literal: Literal) -> _Span | None:
    limits = _limits(literal)
    if limits is None:
        return None
    value = int(literal.val)
    maybe_negative = (
        limits[0] == 0 and value > limits[1] // 2 + 1
    )  # Beside an unsigned number, JAX wraps -1.
    return _Span(_UNKNOWN if maybe_negative else (value, value), frozenset())


def _check_power(squared_base: _Span | None, exponent: _Span | None) -> None:
    """JAX takes a power by squaring the base and halving the exponent, six times only: its 2**64 is
    1.
    """
    if squared_base is None or exponent is None or not (squared_base.axes | exponent.axes):
        return
    if _size(squared_base.interval) > 1 and exponent.interval[1] >= 64:
        raise _Differs(squared_base, exponent)


def _apply(equation: JaxprEqn, operands: list[_Span | None]) -> list[_Span | None]:
    name = equation.primitive.name
    if name == "jit":
        divisor = operands[-1] if equation.params["name"] in ("remainder", "divmod") else None
        if divisor and divisor.axes and _leaves_the_integers("rem", [divisor.interval]):
            raise _Differs(divisor)  # JAX would divide by 1 in place of 0.
        return _follow(equation.params["jaxpr"].jaxpr, operands)
    if name == "random_seed":  # A key takes only the low bits.
        return []
    known = [span for span in operands if span is not None]
    axes = frozenset[str]().union(*(span.axes for span in known))
    bodies = list(_bodies(equation, operands))
    limits = _limits(equation.outvars[0]) if len(equation.outvars) == 1 else None
    if bodies or limits is None or len(known) < len(operands):
        _require_in_range(equation.invars, operands)
        for body, arguments in bodies if axes else []:
            _require_in_range(body.outvars, _follow(body, arguments))
        return []

    if name not in _MODULAR:
        _require_in_range(equation.invars, operands)
    intervals = [span.interval for span in known]
    if axes and _leaves_the_integers(name, intervals):
        raise _Differs(*known)
    if name == "integer_pow":
        intervals.append((equation.params["y"], equation.params["y"]))
    low, high = _RULES[name](*intervals) if name in _RULES else limits
    if limits == (0, 1) and not 0 <= low <= high <= 1:  # A boolean.
        low, high = limits
    return [_Span((low, high) if _size((low, high)) < _FAR else _UNKNOWN, axes)]


def _bodies(
    equation: JaxprEqn, operands: list[_Span | None]
) -> Iterator[tuple[Jaxpr, list[_Span | None]]]:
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


def _limits(atom: Var | Literal) -> Interval | None:
    """The range of a scalar integer or boolean."""
    aval: Any = atom.aval
    if getattr(aval, "shape", None) != ():
        return None
    if jnp.issubdtype(aval.dtype, jnp.integer):
        return int(jnp.iinfo(aval.dtype).min), int(jnp.iinfo(aval.dtype).max)
    return (0, 1) if jnp.issubdtype(aval.dtype, jnp.bool_) else None


def _require_in_range(atoms: Sequence[Var | Literal], spans: Sequence[_Span | None]) -> None:
    from_axes = [span for span in spans if span and span.axes]
    for atom, span in zip(atoms, spans, strict=True):
        limits = _limits(atom)
        if (
            span
            and limits
            and from_axes
            and not limits[0] <= span.interval[0] <= span.interval[1] <= limits[1]
        ):
            raise _Differs(span) if span.axes else _Differs(*from_axes)


def _leaves_the_integers(name: str, intervals: list[Interval]) -> bool:
    """Whether Python could give a fraction or an error."""
    low, high = intervals[-1]
    if name in ("div", "rem"):
        return low <= 0 <= high
    return low < 0 and name.startswith("shift")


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
    return -largest, largest


def _quotient(dividend: Interval, divisor: Interval) -> Interval:
    return _at_corners(lambda a, b: abs(a) // max(abs(b), 1) * (1 if a * b > 0 else -1))(
        dividend, divisor
    )


def _remainder(dividend: Interval, divisor: Interval) -> Interval:
    most = max(_size(divisor) - 1, 0)
    return max(min(dividend[0], 0), -most), min(max(dividend[1], 0), most)


def _bitwise(*intervals: Interval) -> Interval:
    low, high = _hull(*intervals)
    top = 2 ** _size((low, high)).bit_length()
    return -top if low < 0 else 0, top - 1


def _exact_or(
    function: Callable[[int, int], int], bound: Callable[..., Interval]
) -> Callable[..., Interval]:
    """The function's own result for single values, and otherwise a bound."""

    def rule(left: Interval, right: Interval) -> Interval:
        single = left[0] == left[1] and right[0] == right[1]
        return (
            _at_corners(lambda a, b: int(function(a, b)))(left, right)
            if single
            else bound(left, right)
        )

    return rule


def _either(*_: Interval) -> Interval:
    return 0, 1


def _shift_right(value: Interval, shift: Interval) -> Interval:
    return _at_corners(lambda a, n: a >> _count(n))(value, shift)


def _shift_right_logical(value: Interval, shift: Interval) -> Interval:
    return _shift_right(value, shift) if value[0] >= 0 else _UNKNOWN


_RULES: dict[str, Callable[..., Interval]] = {
    "add": _at_corners(operator.add),
    "sub": _at_corners(operator.sub),
    "mul": _at_corners(operator.mul),
    "neg": _at_corners(lambda a: -a),
    "not": _at_corners(lambda a: ~a),
    "max": _at_corners(max),
    "min": _at_corners(min),
    "abs": lambda value: (max(value[0], -value[1], 0), _size(value)),
    "sign": _at_corners(lambda a: (a > 0) - (a < 0)),
    "square": lambda value: _power(value, (2, 2)),
    "integer_pow": _power,
    "div": _quotient,
    "rem": _remainder,
    "eq": _exact_or(operator.eq, _either),
    "ne": _exact_or(operator.ne, _either),
    "and": _exact_or(operator.and_, _bitwise),
    "or": _exact_or(operator.or_, _bitwise),
    "xor": _exact_or(operator.xor, _bitwise),
    "shift_left": _at_corners(lambda a, n: a << _count(n)),
    "shift_right_arithmetic": _shift_right,
    "shift_right_logical": _shift_right_logical,
    "select_n": lambda which, *cases: _hull(*(cases[max(which[0], 0) : which[1] + 1] or cases)),
    "clamp": _hull,
    "convert_element_type": _hull,
    "copy": _hull,
    "stop_gradient": _hull,
    "broadcast_in_dim": _hull,
    "reshard": _hull,
}
