"""Results on disk: netCDF files that say how they were made."""

import dataclasses
import hashlib
import json
import os
from importlib.metadata import version
from typing import Any

import equinox as eqx
import jax
import numpy as np
import xarray as xr

from .._arrays import as_host
from .._files import check_format, write_atomically
from .._status import Fault

FORMAT_VERSION = 1
_LONGEST_LISTED = 100_000  # A longer array is recorded by its hash.

FAULT_FLAGS = {"flag_values": list(map(int, Fault)), "flag_meanings": " ".join(fault.name for fault in Fault)}

_VERSIONS = {"jaxctrl_version": version("jaxctrl"), "jax_version": jax.__version__}


def save_results(results: xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write the results of `compare` or `sweep` as netCDF. The file appears whole or not at all."""
    if not isinstance(results, xr.Dataset):
        raise ValueError(f"results must be the Dataset from compare or sweep, not a {type(results).__name__}")
    stamped = results.assign_attrs(jaxctrl_format=FORMAT_VERSION)
    write_atomically(path, bytes(stamped.to_netcdf(engine="h5netcdf")))


def load_results(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read a file from `save_results`, checking its format. Plain `xarray.open_dataset` reads it too."""
    try:
        results = xr.load_dataset(path, engine="h5netcdf")
    except FileNotFoundError:
        raise
    except OSError as error:
        raise ValueError(f"{path} is not a whole netCDF file: {error}") from None
    check_format(results.attrs.get("jaxctrl_format"), FORMAT_VERSION, path)
    return results


def unskippable(values: np.ndarray) -> np.ndarray:
    """NaN as infinity, in place: xarray's means skip NaN without a word."""
    return np.nan_to_num(values, copy=False, nan=np.inf, posinf=np.inf, neginf=-np.inf)


def provenance(experiment: dict[str, Any]) -> dict[str, Any]:
    """The attributes that every result carries."""
    return dict(
        jaxctrl_format=FORMAT_VERSION,
        **_VERSIONS,
        backend=jax.default_backend(),
        x64=int(jax.config.read("jax_enable_x64")),
        experiment=json.dumps(describe(experiment)),
    )


def describe(value: Any) -> Any:
    """A configuration as plain JSON data."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: describe(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    if isinstance(value, dict):
        return {str(name): describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if eqx.is_array(value):
        array = as_host(value)
        if array.size <= _LONGEST_LISTED:
            return array.tolist()
        return {
            "shape": array.shape,
            "dtype": str(array.dtype),
            "sha256": hashlib.sha256(array.tobytes()).hexdigest(),
        }
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return f"{value.__module__}.{value.__qualname__}" if hasattr(value, "__qualname__") else repr(value)
