"""Least squares and filtering for `identify`, in float64 on the host.

A regression is stored with time last, so that each regressor is contiguous. SciPy loads a
subpackage when it is first used, so a plain `import scipy` keeps `import jaxctrl` quick.
"""

import numpy as np
import scipy
from jaxtyping import Float

RESOLUTION = 1e-10  # Signals have unit spread, and anything under this is rounding.
_LARGEST_POLE = 1 - 1e-6

Rows = Float[np.ndarray, "_ _"]
Signal = Float[np.ndarray, " _"]
Polynomial = Float[np.ndarray, " _"]  # Monic, in the delay operator.


def triangular(rows: Float[np.ndarray, "k steps"]) -> Float[np.ndarray, "k k"]:
    """The upper triangular R with R'R = rows rows', plus a ridge that keeps it invertible."""
    gram = rows @ rows.T
    sizes = np.sqrt(np.diag(gram)) + RESOLUTION
    factor, failed = scipy.linalg.lapack.dpotrf(gram / np.outer(sizes, sizes))
    if not failed and np.diag(factor).min(initial=1) > 1e-4:
        return factor * sizes
    # The quick way squares the condition number, which slow poles make large.
    padded = np.hstack([rows, np.diag(1e-12 * sizes)]).T
    block = min(32, len(rows))
    factor = scipy.linalg.lapack.dgeqrt(block, padded, overwrite_a=True)[0]
    return np.triu(factor[: len(rows)])


def solve(
    factor: Float[np.ndarray, "k k"], right: Float[np.ndarray, "k ..."], *, transposed: bool = False
) -> Float[np.ndarray, "k ..."]:
    """Divide by an upper triangular matrix, or by its transpose."""
    return scipy.linalg.solve_triangular(factor, right, trans=int(transposed), check_finite=False)


def coefficients(rows: Rows) -> Signal:
    """The mixture of the other rows that comes closest to the last."""
    factor = triangular(rows)
    return solve(factor[:-1, :-1], factor[:-1, -1])


def orthonormal(rows: Float[np.ndarray, "k steps"]) -> Float[np.ndarray, "k steps"]:
    """Orthonormal rows with the same span. Those that add nothing come out near zero."""
    return solve(triangular(rows), np.eye(len(rows))).T @ rows


def spread(values: Signal) -> float:
    """The standard deviation of Gaussian values about zero, unmoved by a tenth of wild ones."""
    return float(np.quantile(abs(values), 0.8) / 1.2816) + RESOLUTION


def delayed(signal: Float[np.ndarray, " steps"], most: int) -> Float[np.ndarray, "_ steps"]:
    """A view whose row k is the signal k steps earlier, with zeros before its start."""
    padded = np.concatenate([np.zeros(most), signal])
    return np.lib.stride_tricks.sliding_window_view(padded, len(signal))[::-1]


def correlations(
    rows: Float[np.ndarray, "k steps"], signal: Float[np.ndarray, " steps"], most: int
) -> Float[np.ndarray, "k _"]:
    """Each row's inner product with the signal, delayed by 0 to `most` steps."""
    size = scipy.fft.next_fast_len(len(signal) + most, real=True)
    spectra = np.fft.rfft(rows, size) * np.fft.rfft(signal, size).conj()
    return np.fft.irfft(spectra, size)[:, : most + 1]


def through_poles(
    denominator: Polynomial, signals: Float[np.ndarray, "*shape"]
) -> Float[np.ndarray, "*shape"]:
    """Filter along the last axis by 1 / denominator."""
    if len(denominator) == 1:
        return signals
    # Decaying into subnormal numbers would slow all the arithmetic that follows.
    return np.asarray(scipy.signal.lfilter([1.0], denominator, signals + 1e-100))


def stable(polynomial: Polynomial) -> Polynomial:
    """The polynomial with its roots reflected into the unit circle."""
    roots = np.roots(polynomial)
    sizes = abs(roots)
    outside = sizes > _LARGEST_POLE
    if not outside.any():
        return polynomial
    roots[outside] *= np.minimum(1 / sizes[outside], _LARGEST_POLE) / sizes[outside]
    return np.poly(roots).real
