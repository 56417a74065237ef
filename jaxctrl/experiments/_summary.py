"""Results as a table."""

import html

import numpy as np
import pandas as pd
import xarray as xr

from ..core._arrays import expect
from ._storage import ROLE

UNCERTAIN = "regret_uncertain"


class Summary(pd.DataFrame):
    """A table that prints all its columns, and under them what its regret is against."""

    @property
    def _constructor(self) -> type["Summary"]:
        return Summary

    def __repr__(self) -> str:
        with pd.option_context("display.max_columns", None, "display.expand_frame_repr", False):
            return "\n".join([super().__repr__(), *notes_of(self)])

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()
        return table and table + "".join(f"<p>{html.escape(note)}</p>" for note in notes_of(self))


def notes_of(table: pd.DataFrame) -> list[str]:
    notes = []
    if "comparator" in table.attrs:
        notes.append(f"Regret is against the {table.attrs['comparator']}.")
    if "warning" in table.attrs:
        notes.append(table.attrs["warning"])
    return notes


def summary(results: xr.Dataset, over: str = "seed") -> Summary:
    """Each scalar result's mean over an axis, its standard error, and the number of failed runs.

    A failed run makes its mean infinite. To leave such runs out, pass
    `results.where(~results.failed)`.

    Args:
        results: What `compare` or `sweep` returned.
        over: The axis to average over.

    Returns:
        A pandas table, whose `attrs["comparator"]` names what any regret is against. If that
        comparator failed or is not certain to within 1% on some runs, the column `regret_uncertain`
        counts them.
    """
    expect(results, xr.Dataset, "results", "the Dataset from compare or sweep")
    if "failed" not in results:
        raise ValueError("results has no variable `failed`: pass the Dataset from compare or sweep")
    if over not in results.dims:
        if over != "seed":
            raise ValueError(f"over must be one of {list(results.failed.dims)}, but is {over!r}")
        results = results.drop_vars(over, errors="ignore").expand_dims(over)
    failed = results["failed"]
    uncertain = count_uncertain(results, over)
    names = _scalar_results(results)
    taken = {*names, *map(str, results.dims)}

    def unused(name: str) -> str:
        return unused(f"{name}_") if name in taken else name

    columns = {}
    for name in names:
        columns[name], columns[unused(f"{name}_stderr")] = mean_and_error(results[name], over)
    if uncertain.any():
        columns[UNCERTAIN] = uncertain
    marks = (
        values == 1 for values in results.data_vars.values() if values.attrs.get(ROLE) == "finished"
    )
    finished = next(marks, True)
    columns[unused("runs")] = (failed.notnull() & finished).sum(over)
    columns["failed"] = failed.fillna(1).sum(over).astype(int)

    table = xr.Dataset(columns).reset_coords(drop=True)
    table = Summary(
        table.to_dataframe() if table.dims else table.expand_dims(row=["all"]).to_dataframe()
    )
    if "comparator" in results.attrs:
        table.attrs["comparator"] = results.attrs["comparator"]
    if uncertain.any():
        table.attrs["warning"] = (
            f"The regret of {int(uncertain.sum())} runs is uncertain: the comparator failed, or "
            "its gap is over 1% of its cost."
        )
    return table


def count_uncertain(results: xr.Dataset, over: str | None = None) -> xr.DataArray:
    """The runs of a comparison whose comparator cannot be trusted."""
    if "comparator" not in results.attrs or UNCERTAIN not in results:
        return xr.DataArray(0)
    return (results[UNCERTAIN] == 1).sum(over)


def mean_and_error(values: xr.DataArray, over: str) -> tuple[xr.DataArray, xr.DataArray]:
    """The mean and its standard error, which is infinite if the mean is and zero for one run."""
    count = values.notnull().sum(over)
    values = values.astype(np.result_type(values.dtype, float))
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = values.sum(over) / count
        error = ((abs(values - mean) ** 2).sum(over) / (count * (count - 1).clip(1))) ** 0.5
    return mean, error.where(np.isfinite(mean), np.inf)


def _scalar_results(results: xr.Dataset) -> list[str]:
    """The variables with one value per run, less the bookkeeping.

    A name alone does not make one bookkeeping.
    """
    roles = {str(name): values.attrs.get(ROLE) for name, values in results.data_vars.items()}
    bookkeeping = {"failed", *(name for name, role in roles.items() if role)}
    if "comparator" in results.attrs:
        bookkeeping |= {"gap", UNCERTAIN}
    lanes = set(results["failed"].dims)
    return [name for name in roles if name not in bookkeeping and set(results[name].dims) == lanes]
