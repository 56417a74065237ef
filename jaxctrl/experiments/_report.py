"""What a named experiment returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr


class Report(NamedTuple):
    results: xr.Dataset
    table: pd.DataFrame
    findings: dict[str, float]
    draw: Callable[[Any], Any]  # Draws on a Matplotlib figure.


def slope(x: Any, y: Any) -> float:
    """The slope of a line through the points on logarithmic axes; NaN unless all are positive."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    usable = len(set(x)) > 1 and np.isfinite(y).all() and (y > 0).all()
    return float(np.polyfit(np.log(x), np.log(y), 1)[0]) if usable else np.nan
