"""Sizes that are chosen for speed. Changing one changes results only by rounding."""

from ._compiler import on_cpu

BLOCK = 32  # Steps that the blocked loop takes at once; a power of two.

_DISPATCH = 30_000  # The multiplications that take as long as one more turn of a loop on a CPU.


def lifting_steps(states: int, inputs: int, outputs: int) -> int:
    """How many of a block's steps one product should take.

    Shorter pieces take less arithmetic but more dispatching.
    """
    if not on_cpu():  # Each piece would be another kernel launch.
        return BLOCK

    def work_per_step(steps: int) -> float:
        return ((states + inputs * steps) * (states + outputs * steps) + _DISPATCH) / steps

    return min((2**power for power in range(BLOCK.bit_length())), key=work_per_step)


def fold_rounds(rounds: int, rows: int, parameters: int) -> int:
    """How many rounds, of `rows` rows each, should share one Cholesky factor. It divides `rounds`.

    It balances the products with the metric against the cubic cost of factoring.
    """
    most_rows = max(40, min(parameters // 4, 128)) if on_cpu() else 128
    divisors = [size for size in range(2, rounds + 1) if rounds % size == 0]
    return max((size for size in divisors if size * rows <= most_rows), default=1)


def prefers_rows(rows: int, parameters: int) -> bool:
    """Whether many lanes are quickest one row at a time, with no LAPACK call."""
    return parameters <= 32 and rows <= 8


def prefers_a_kernel(rounds: int, rows: int, parameters: int) -> bool:
    """Whether one lane is quickest one row at a time in a kernel, as while it fits the cache."""
    return rounds > 1 and rows <= 8 and parameters <= 80
