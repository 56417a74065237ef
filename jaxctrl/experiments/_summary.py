"""Results as a table."""

import numpy as np
import pandas as pd
import xarray as xr

from .._arrays import expect

_BOOKKEEPING = ("failed", "fault", "fault_step", "gap")


def summary(results: xr.Dataset, over: str = "seed") -> pd.DataFrame:
    """Each scalar result's mean over an axis, its standard error, and the number of failed runs.

    A failed run makes its mean infinite. To leave such runs out, pass `results.where(~results.failed)`.
    """
    expect(results, xr.Dataset, "results", "the Dataset from compare or sweep")
    if "failed" not in results:
        raise ValueError("results has no variable `failed`: pass the Dataset from compare or sweep")
    if over not in results.dims:
        if over != "seed":
            raise ValueError(f"over must be one of {list(results.failed.dims)}, but is {over!r}")
        results = results.drop_vars(over, errors="ignore").expand_dims(over)
    lanes, columns = set(results.failed.dims), {}
    for name, values in results.data_vars.items():
        if set(values.dims) == lanes and not str(name).endswith(_BOOKKEEPING):
            columns[name], columns[f"{name}_stderr"] = mean_and_error(values, over)
    columns["runs"], columns["failed"] = (
        results.failed.notnull().sum(over),
        results.failed.fillna(1).sum(over).astype(int),
    )
    table = xr.Dataset(columns).reset_coords(drop=True)
    return table.to_dataframe() if table.dims else table.expand_dims(row=["all"]).to_dataframe()


def mean_and_error(values: xr.DataArray, over: str) -> tuple[xr.DataArray, xr.DataArray]:
    """The mean and its standard error, which is infinite if the mean is and zero for a single run."""
    count = values.notnull().sum(over)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = values.astype(float).sum(over) / count
        error = (((values - mean) ** 2).sum(over) / (count * (count - 1).clip(1))) ** 0.5
    return mean, error.where(np.isfinite(mean), np.inf)
