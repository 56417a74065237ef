"""What a named experiment returns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from ..core._arrays import Values


class Report(NamedTuple):
    results: xr.Dataset
    table: pd.DataFrame
    findings: dict[str, float]
    draw: Callable[[Figure], object]


def slope(x: Values, y: Values) -> float:
    """The slope of a line through the points on logarithmic axes; NaN unless all are positive."""
    x = np.asarray(x, float)
    y = np.asarray(y, float)
    usable = len(set(x)) > 1 and np.isfinite(y).all() and (y > 0).all()
    return float(np.polyfit(np.log(x), np.log(y), 1)[0]) if usable else np.nan
