"""Results on disk: netCDF files that say how they were made."""

import dataclasses
import hashlib
import io
import json
import os
from collections.abc import Hashable, Mapping
from importlib.metadata import version
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ..core._arrays import as_host
from ..core._files import FORMAT, FilePath, check_format, write_atomically
from ..core._status import Fault

_LONGEST_LISTED = 100_000  # A longer array is recorded by its hash.

FAULT_FLAGS = {
    "flag_values": list(map(int, Fault)),
    "flag_meanings": " ".join(fault.name for fault in Fault),
}

# The attribute of a variable that is bookkeeping: "fault", "fault_step" or "finished".
ROLE = "jaxctrl_role"

_VERSIONS = {"jaxctrl_version": version("jaxctrl"), "jax_version": jax.__version__}


def save_results(results: xr.Dataset, path: FilePath) -> None:
    """Write results as netCDF, or raise a `ValueError` that names what netCDF cannot hold.

    Args:
        results: The Dataset from `compare`, `sweep` or `load_sweep`.
        path: The file, which appears whole or not at all. An existing one keeps its mode, and a
            symbolic link is followed.
    """
    if not isinstance(results, xr.Dataset):
        raise ValueError(
            f"results must be the Dataset from compare or sweep, not a {type(results).__name__}"
        )
    stamped = results.assign_attrs(jaxctrl_format=FORMAT)
    for name, values in results.data_vars.items():
        if widened(values.dtype) != values.dtype:
            stamped[name] = values.astype(widened(values.dtype))
    check_storable(stamped)
    write_atomically(path, _as_netcdf(stamped))


def load_results(path: FilePath) -> xr.Dataset:
    """Read a file of results, checking its format. Plain `xarray.open_dataset` reads it too.

    Args:
        path: A file from `save_results`, or a sweep's `results.nc`. For a sweep's folder, use
            `load_sweep`.

    Returns:
        The Dataset that was saved.
    """
    if os.path.isdir(path):
        raise ValueError(f"path {path} is a folder: read a sweep's finished points with load_sweep")
    try:
        results = xr.load_dataset(path, engine="h5netcdf")
    except FileNotFoundError:
        raise
    except OSError as error:
        raise ValueError(f"{path} is not a whole netCDF file: {error}") from None
    if check_format(results.attrs.get("jaxctrl_format"), path) == 1:
        dtypes = {str(name): values.dtype for name, values in results.data_vars.items()}
        for name, role in roles_in_format_1(dtypes).items():
            results[name].attrs[ROLE] = role
    return results


def role_attrs(role: str | None) -> dict[str, object]:
    """The attributes of a variable with this role. A plain result has none."""
    if role is None:
        return {}
    return {ROLE: role, **(FAULT_FLAGS if role == "fault" else {})}


def roles_in_format_1(dtypes: Mapping[str, np.dtype]) -> dict[str, str]:
    """Format 1 stored no roles, but there a run's status is a pair of integers, `*fault` and
    `*fault_step`.
    """
    roles = {}
    for name, dtype in dtypes.items():
        step = f"{name}_step"
        if (
            name.rpartition("_")[2] == "fault"
            and step in dtypes
            and dtype == dtypes[step] == np.int32
        ):
            roles[name] = "fault"
            roles[step] = "fault_step"
    return roles


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype, or in place of bfloat16, int4 and the like one that files hold without loss."""
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    if jnp.issubdtype(dtype, jnp.integer) and dtype.kind == "V":
        return np.dtype(np.int8)
    return dtype


def check_storable(results: xr.Dataset) -> None:
    """Refuse, by name, what would not come back from netCDF.

    It tries one number of each variable, and all text.
    """
    samples: dict[Hashable, xr.Variable] = {dim: xr.Variable((), 0) for dim in results.dims}
    for index, (name, variable) in enumerate(results.variables.items()):
        tried = (
            variable
            if _is_text(variable)
            else variable.isel({dim: slice(1) for dim in variable.dims})
        )
        own_dims = [f"jaxctrl_{index}_{axis}" for axis in range(tried.ndim)]
        samples[name] = xr.Variable(own_dims, tried.values, variable.attrs)
    if (fault := _round_trip_fault(samples, results.attrs)) is None:
        return
    for name, sample in samples.items():
        if cause := _round_trip_fault({name: xr.Variable((), 0)}, {}):
            raise ValueError(
                f"the name {name!r} cannot be stored in netCDF, so choose another: {cause}"
            )
        if cause := _round_trip_fault({name: sample}, {}):
            what = "labels" if _is_text(sample) else f"{sample.dtype} values or the attributes"
            raise ValueError(f"the {what} of {name!r} cannot be stored in netCDF: {cause}")
    raise ValueError(f"the results cannot be stored in netCDF: {fault}")


def _is_text(variable: xr.Variable) -> bool:
    return variable.dtype.kind in "OSU"


def _round_trip_fault(
    variables: Mapping[Hashable, xr.Variable], attrs: Mapping[Hashable, object]
) -> str | None:
    dataset = xr.Dataset(variables, attrs=attrs)
    try:
        back = xr.load_dataset(io.BytesIO(_as_netcdf(dataset)), engine="h5netcdf")
    except Exception as error:  # Three libraries are at work, each with errors of its own.
        return str(error) or type(error).__name__
    for name, values in dataset.variables.items():
        if name not in back.variables or not back.variables[name].equals(values):
            return "it would come back changed"
    return None


def _as_netcdf(dataset: xr.Dataset) -> bytes:
    return bytes(dataset.to_netcdf(engine="h5netcdf"))


def unskippable(values: np.ndarray) -> np.ndarray:
    """NaN as infinity, in place: xarray's means skip NaN without a word."""
    return np.nan_to_num(values, copy=False, nan=np.inf, posinf=np.inf, neginf=-np.inf)


def provenance(experiment: dict[str, Any]) -> dict[str, Any]:
    """The attributes that every result carries."""
    return dict(
        jaxctrl_format=FORMAT,
        **_VERSIONS,
        backend=jax.default_backend(),
        x64=int(jax.config.read("jax_enable_x64")),
        experiment=json.dumps(describe(experiment)),
    )


def describe(value: Any) -> Any:
    """A configuration as plain JSON data."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {
            field.name: describe(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if field.repr
        }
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
    return (
        f"{value.__module__}.{value.__qualname__}"
        if hasattr(value, "__qualname__")
        else repr(value)
    )
