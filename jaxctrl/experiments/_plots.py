"""Plots that draw on Matplotlib axes, new ones unless given, and return them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy
import xarray as xr

from ..core._arrays import Values, as_numpy, as_positive, expect
from ..evaluation._loop_response import LoopResponse
from ..evaluation._simulate import Rollout
from ._summary import count_uncertain, mean_and_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FAINTEST_SENSITIVITY = 1e-3


def plot_regret(results: xr.Dataset, ax: "Axes | None" = None) -> "Axes":
    """Plot each controller's mean regret, with a 95% confidence band.

    Args:
        results: What `compare` returned.
        ax: The Matplotlib axes to draw on; by default new ones.

    Returns:
        The axes.
    """
    ax = _curves(results, "regret", ax)
    ax.set_ylabel("regret")
    ax.set_title(
        _literal(f"against the {results.attrs.get('comparator', 'comparator')}"),
        fontsize="small",
        wrap=True,
    )
    return ax


def plot_cost(results: xr.Dataset, ax: "Axes | None" = None) -> "Axes":
    """Plot each controller's mean cost per step, with a 95% confidence band.

    Args:
        results: What `compare` returned.
        ax: The Matplotlib axes to draw on; by default new ones.

    Returns:
        The axes.
    """
    ax = _curves(results, "cost", ax)
    ax.set_ylabel("cost per step")
    return ax


def plot_trajectory(run: Rollout, signal: str = "y", ax: "Axes | None" = None) -> "Axes":
    """Plot every channel of one of a run's signals.

    Args:
        run: A single run.
        signal: "y", "u", "w", "e" or "cost".
        ax: The Matplotlib axes to draw on; by default new ones.

    Returns:
        The axes.
    """
    expect(run, Rollout, "run", "a Rollout from simulate")
    values = getattr(run, signal) if signal in ("y", "u", "w", "e", "cost") else None
    if values is None or run.cost.ndim != 1:
        raise ValueError(
            "signal must name one that a single run saved, from y, u, w, e and cost, but is "
            f"{signal!r}"
        )
    ax = _axes(ax)
    values = np.asarray(values).reshape(len(values), -1)
    lines = ax.plot(run.every * np.arange(1, len(values) + 1) - 1, values, linewidth=0.8)
    ax.set(xlabel="step", ylabel=signal)
    return _legend(ax, lines, [f"{signal}[{channel}]" for channel in range(len(lines))])


def plot_filter(params: Rollout | Values, ax: "Axes | None" = None) -> "Axes":
    """Plot a filter's taps against lag.

    Args:
        params: A filter of shape (memory, inputs, channels), or a run that ended with one.
        ax: The Matplotlib axes to draw on; by default new ones.

    Returns:
        The axes.
    """
    params = as_numpy(params.params if isinstance(params, Rollout) else params, "params")
    if params.ndim != 3:
        raise ValueError(
            f"params must have shape (memory, inputs, channels), but has shape {params.shape}"
        )
    ax = _axes(ax)
    lines = ax.plot(params.reshape(len(params), -1), marker=".")
    ax.set(xlabel="lag", ylabel="tap")
    return _legend(
        ax,
        lines,
        [f"channel {channel} to u[{row}]" for row, channel in np.ndindex(params.shape[1:])],
    )


def plot_sensitivity(
    responses: LoopResponse | Mapping[Any, LoopResponse],
    dt: Values | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the sensitivity's largest singular value against frequency, with each loop's margins.

    A curve starts where it first passes -60 dB. That of an unstable loop is dotted.

    Args:
        responses: What `loop_response` returned, or several of those by name.
        dt: The sample time in seconds, for frequencies in hertz.
        ax: The Matplotlib axes to draw on; by default new ones.

    Returns:
        The axes.
    """
    named = responses if isinstance(responses, Mapping) else {"loop": responses}
    if not named:
        raise ValueError("responses must hold at least one loop, but is empty")
    for response in named.values():
        expect(response, LoopResponse, "responses", "what loop_response returned, or a dict of it")
    unit = 1.0 if dt is None else 2 * np.pi * float(as_positive(dt, "dt"))
    ax = _axes(ax)
    lines = []
    for response in named.values():
        frequencies, decibels = _sensitivity_curve(response)
        style = "-" if response.stable else ":"
        lines += ax.semilogx(frequencies / unit, decibels, style, linewidth=0.8)
    ax.grid(True, alpha=0.3)
    ax.set_xlabel("frequency (radians per step)" if dt is None else "frequency (Hz)")
    ax.set_ylabel("sensitivity (dB)")
    labels = [f"{name}: {_margins(each)}" for name, each in named.items()]
    return _legend(ax, lines, labels, fontsize="x-small")


def plot_sweep(
    results: xr.Dataset, x: str, y: str, value: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Plot a heat map over two axes, averaged over the rest. A cell with failed runs counts them.

    Args:
        results: What `sweep` returned.
        x: The name of the horizontal axis.
        y: The name of the vertical axis.
        value: The name of the result; by default the first that is a float.
        ax: The Matplotlib axes to draw on; by default new ones.

    Returns:
        The axes.
    """
    expect(results, xr.Dataset, "results", "the Dataset from sweep")
    if x == y or not {x, y} <= set(results.failed.dims):
        raise ValueError(
            f"x and y must be two of the axes {list(results.failed.dims)}, but are {x!r} and {y!r}"
        )
    if value is None:
        value = next(
            str(name) for name, values in results.data_vars.items() if values.dtype.kind == "f"
        )
    values = _variable(results, value)
    grid = lambda array, reduce: (
        reduce(array, [dim for dim in array.dims if dim not in (x, y)]).transpose(y, x).values
    )
    ax = _axes(ax)
    image = ax.imshow(
        np.ma.masked_invalid(grid(values, xr.DataArray.mean)), origin="lower", aspect="auto"
    )
    ax.figure.colorbar(image, ax=ax, label=_literal(value))
    failures = grid(results.failed, xr.DataArray.sum)
    for row, column in np.argwhere(failures).tolist():
        ax.text(
            column,
            row,
            f"{failures[row, column]} failed",
            ha="center",
            va="center",
            color="red",
            size="small",
        )
    for axis, name in ((ax.xaxis, x), (ax.yaxis, y)):
        labels = [
            f"{label:.3g}" if isinstance(label, float) else _literal(label)
            for label in results[name].values.tolist()
        ]
        stride = 1 + len(labels) // 12
        axis.set_ticks(range(0, len(labels), stride), labels[::stride])
        axis.set_label_text(_literal(name))
    return ax


def draw_band(ax: "Axes", x: Values, values: xr.DataArray, **style: Any) -> Any:
    """The mean over seeds against x, with Student's 95% band. Returns the line."""
    values = (
        values
        if "seed" in values.dims
        else values.drop_vars("seed", errors="ignore").expand_dims("seed")
    )
    mean, error = (part.where(np.isfinite(part)).values for part in mean_and_error(values, "seed"))
    width = scipy.special.stdtrit(max(values.sizes["seed"] - 1, 1), 0.975) * error
    (line,) = ax.plot(x, mean, **style)
    ax.fill_between(x, mean - width, mean + width, color=line.get_color(), alpha=0.25, linewidth=0)
    return line


def _curves(results: xr.Dataset, name: str, ax: "Axes | None") -> "Axes":
    expect(results, xr.Dataset, "results", "the Dataset from compare")
    _variable(results, name)
    results = results if "controller" in results.dims else results.expand_dims("controller")
    ax = _axes(ax)
    lines = []
    labels = []
    for index in range(results.sizes["controller"]):
        rival = results.isel(controller=index)
        lines.append(draw_band(ax, rival.time.values, rival[name]))
        counts = dict(
            failed=int(rival.failed.sum()),
            uncertain=int(count_uncertain(rival)) * (name == "regret"),
        )
        remarks = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        labels.append(
            f"{rival.controller.item()} ({remarks})" if remarks else f"{rival.controller.item()}"
        )
    ax.set_xlabel("step")
    return _legend(ax, lines, labels)


def _sensitivity_curve(response: LoopResponse) -> tuple[np.ndarray, np.ndarray]:
    """Frequencies that a logarithmic axis can show, in order, and the decibels at each."""
    drawable = np.isfinite(response.sensitivity).all((1, 2)) & (response.frequencies > 0)
    order = np.argsort(response.frequencies)
    shown = order[drawable[order]]
    gains = np.linalg.norm(response.sensitivity[shown], ord=2, axis=(1, 2))
    # An integrator's endless slope would squeeze the peaks into a corner.
    first = min(np.flatnonzero(gains > _FAINTEST_SENSITIVITY), default=0)
    return response.frequencies[shown][first:], 20 * np.ma.log10(gains[first:])


def _margins(response: LoopResponse) -> str:
    if not response.stable:
        return "unstable"
    lower, upper = response.gain_margin
    kind = "disk " if response.margins == "disk" else ""
    return (
        f"peak {response.peak_sensitivity_db:.1f} dB, {kind}gain {lower:.2f} to {upper:.2f}, "
        f"phase {response.phase_margin:.0f}°"
    )


def _variable(results: xr.Dataset, name: str) -> xr.DataArray:
    if name not in results:
        raise ValueError(f"results has no {name!r}, only {list(results.data_vars)}")
    return results[name]


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # It takes a while, and picks a backend.

    return plt.subplots(layout="constrained")[1]


def _legend(ax: "Axes", lines: list[Any], labels: list[str], fontsize: str | None = None) -> "Axes":
    for line, label in zip(lines, labels, strict=True):
        line.set_label(_literal(label))
    if len(lines) <= 12:
        # Matplotlib hides a label that starts with an underscore, so the texts are set afterwards.
        legend = ax.legend(lines, ["."] * len(lines), fontsize=fontsize)
        for text, line in zip(legend.get_texts(), lines, strict=True):
            text.set_text(line.get_label())
    return ax


def _literal(text: object) -> str:
    """Users' text, safe from being read as mathematics."""
    return str(text).replace("$", r"\$")
