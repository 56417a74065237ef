"""The published plants and recorded traces, which are other people's and are not part of this
repository.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxctrl as jc

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
PLANTS = sorted(path.stem for path in DATA.glob("plants/*.json"))
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the published data is not here")


def plant_named(name):
    model = json.loads((DATA / "plants" / f"{name}.json").read_text())
    if model["time"] == "continuous":
        return jc.LinearSystem.from_continuous(model["A"], model["B"], model["C"], dt=model["dt"])
    return jc.LinearSystem(model["A"], model["B"], model["C"])


def input_disturbances(inputs, steps=5000, seed=0):
    """Disturbances that enter with the inputs: the first three are the standard ones."""
    noise = np.random.default_rng(seed).normal(size=(steps, inputs))
    temperature = pd.read_csv(DATA / "traces/greensboro_tmy3_hourly.csv")["Dry-bulb (C)"].to_numpy()
    demand = pd.to_numeric(pd.read_csv(DATA / "traces/ercot_demand_hourly.csv")["demand (MW)"], errors="coerce")
    quake = pd.read_csv(DATA / "traces/el_centro_1940.csv")["acc (g)"].to_numpy()
    shapes = dict(
        sinusoid=np.sin(0.2 * np.arange(steps)),
        temperature=temperature[:steps] / 10,
        white=None,
        demand=demand.interpolate().to_numpy()[:steps] / 4e4,
        earthquake=10 * np.resize(quake, steps),
    )
    return {name: noise if shape is None else shape[:, None] + 0.05 * noise for name, shape in shapes.items()}
