"""The names under which a state's leaves are stored, and the migration of each older format."""

from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jaxtyping import PyTree

from ..core._files import FORMAT
from ..core._status import Phase
from ._monitor import Monitor
from ._tolerances import WINDOW

# The library's class: {field: its name in users' files}. "" adds no name of its own. Any other
# field is stored under its own name, so when one is renamed or moved it needs a row here.
STORED_AS = {
    "DRCState": {"response": "own"},
    "GuardState": {"inner": ""},
    "Ridge": {"diagonal": "held", "period": "page"},
    "NewtonState": {"V": "0", "multiplier": "1"},
    "SumState": {"G": "0", "rounds": "1", "metric": "2"},
    "Model": {"reach": ""},
    "Reach": {"weighted": "reach", "unweighted": "unweighted_reach"},
}

_ROOMY = 1024  # A cap of this many times 32 steps' cost leaves a working filter alone.

Stored = dict[str, np.ndarray]
Wanted = Mapping[str, object]  # An example of each leaf that the reader expects.


def named_leaves(state: PyTree) -> dict[str, object]:
    """The leaves in order, each under a path such as `.learner.V`."""
    leaves = {}
    for path, leaf in _paths(state):
        name = "." + ".".join(path)
        while name in leaves:  # The keys of a dict may hold dots.
            name += "'"
        leaves[name] = leaf
    return leaves


def _paths(node: PyTree) -> Iterator[tuple[tuple[str, ...], object]]:
    kind = type(node)
    renamed = STORED_AS.get(kind.__name__, {}) if kind.__module__.startswith("jaxctrl.") else {}
    for step, child in jax.tree.leaves_with_path(node, lambda other: other is not node):
        if not step:
            yield (), child
            continue
        field = jax.tree_util.keystr(step, simple=True)
        own = () if renamed.get(field) == "" else (renamed.get(field, field),)
        for path, leaf in _paths(child):
            yield (*own, *path), leaf


def _from_format_1(arrays: Stored, wanted: Wanted) -> Stored:
    added = {}
    for name, example in wanted.items():
        if name.endswith((".audit.drift", ".audit.size", ".audit.error", ".audit.excess")):
            added[name] = np.zeros_like(example)  # A run's audit begins anew.
        # It held one reach, which was the kind that its learner reads.
        if name.endswith(".unweighted_reach"):
            reach = name.removesuffix("unweighted_reach") + "reach"
            added |= {name: arrays[reach]} if reach in arrays else {}
    for owner in {name.partition(".watch.")[0] for name in arrays if ".watch." in name}:
        if f"{owner}.monitor.phase" in wanted:
            arrays = _watch_as_monitor(arrays, owner)
    return added | arrays


def _watch_as_monitor(arrays: Stored, owner: str) -> Stored:
    """Format 1 backed off by other measures. The guard keeps its verdicts, and its leniency.

    `ceiling` bounded the cost of a window, and three times that was tolerated on average.
    """
    prefix = f"{owner}.watch."
    watch = {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
    gain = watch["gain"]
    strikes = np.floor(watch["strikes"]).astype(np.int32)
    a_window = np.full(gain.shape, WINDOW, np.int32)
    fresh = Monitor.initial(0, gain.dtype)
    monitor = jax.tree.map(lambda leaf: np.full(gain.shape, leaf), fresh)._replace(
        phase=np.where(gain == 0, Phase.PAUSED, Phase.ACTIVE).astype(np.int32),
        gain=gain,
        level=watch["ceiling"],
        cap=(_ROOMY * gain**2 * np.maximum(watch["ceiling"], watch["felt"])).astype(gain.dtype),
        alarms=watch["alarms"],
        strikes=strikes,
        outstanding=strikes,
        usual=3 * watch["ceiling"] / WINDOW,
        elapsed=a_window,
        span=a_window,
        age=a_window,
    )
    kept = {name: array for name, array in arrays.items() if not name.startswith(prefix)}
    leaves = named_leaves(monitor).items()
    return kept | {f"{owner}.monitor{name}": np.asarray(leaf) for name, leaf in leaves}


_MIGRATIONS = {1: _from_format_1}  # From each format to the next.


def migrated(arrays: Stored, version: int, wanted: Wanted) -> Stored:
    """A file's arrays, as the current format would hold them."""
    for older in range(version, FORMAT):
        arrays = _MIGRATIONS[older](arrays, wanted)
    return arrays
