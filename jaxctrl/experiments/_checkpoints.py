"""A sweep's folder: claims that name the experiment, one whole file per finished batch, and at last
the results.

`sweep.json` is the first claim, and never changes. Each later set of library versions adds a claim
of its own.
"""

import json
import uuid
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core._files import FilePath, LaterFormat, check_format, load_arrays, save_arrays, write_once
from ._batches import Arrays
from ._layout import Layout
from ._record import Record


class Claim(NamedTuple):
    record: Record | None  # Format 1 has none.
    long_axes: dict[str, list[object]]


class Batch(NamedTuple):
    points: np.ndarray
    results: Arrays
    record: Record | None


class Checkpoints:
    def __init__(self, folder: FilePath) -> None:
        self.folder = Path(folder)
        self.manifest = self.folder / "sweep.json"
        self.results = self.folder / "results.nc"
        if self.folder.is_file():
            raise ValueError(f"folder {folder} is a file")

    def refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"folder {self.folder} holds a different experiment: {reason}. Name another folder; "
            "load_sweep reads the finished points of this one"
        )

    def claim_paths(self) -> list[Path]:
        first = [self.manifest] if self.manifest.exists() else []
        return first + sorted(self.folder.glob("sweep-*.json"))

    def claims(self) -> list[Claim]:
        return [read_claim(path) for path in self.claim_paths()]

    def check(self, record: Record) -> None:
        """Refuse a folder that is plainly another's. It writes nothing."""
        # Hidden files are unfinished writes, or a file browser's.
        if any(self.folder.glob("[!.]*")) and not self.manifest.exists():
            raise ValueError(
                f"folder {self.folder} holds other files and no sweep: name an empty or a new "
                "folder"
            )
        for claim in self.claims():
            if claim.record is not None and (difference := record.difference(claim.record)):
                raise self.refusal(difference)

    def claim(self, record: Record, layout: Layout) -> None:
        """Become the one experiment that may write here under these versions, or refuse."""
        if self.manifest.exists():
            first = read_claim(self.manifest).record
            later = first is None or first.setup != record.setup
            path = self.folder / f"sweep-{record.setup}.json" if later else self.manifest
        else:
            path = self.manifest
        if not path.exists():
            write_once(path, record.text(layout).encode())
        winner = read_claim(path).record
        if winner != record:
            raise self.refusal("another sweep has just claimed it")

    def batch_paths(self) -> list[Path]:
        return sorted(self.folder.glob("batch-*.npz"))

    def add(self, points: np.ndarray, results: Arrays, record: Record) -> None:
        arrays = {f".{name}": values for name, values in results.items()}
        arrays["points"] = points
        arrays["record"] = np.array(record.text().encode())
        save_arrays(self.folder / f"batch-{uuid.uuid4().hex}.npz", arrays)


def read_batch(path: Path) -> Batch:
    try:
        arrays = load_arrays(path)
    except LaterFormat:
        raise
    except ValueError as error:
        raise ValueError(
            f"{error}. Delete that file, and the sweep computes its points again"
        ) from None
    if "points" not in arrays:
        raise ValueError(f"{path} is not a sweep's batch")
    record = Record.parse(json.loads(arrays["record"].item()), path) if "record" in arrays else None
    results = {
        name.removeprefix("."): values for name, values in arrays.items() if name.startswith(".")
    }
    return Batch(arrays["points"], results, record)


def read_claim(path: Path) -> Claim:
    try:
        found = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if check_format(found.get("jaxctrl_format"), path) == 1:
        return Claim(None, {})
    return Claim(Record.parse(found, path), found.get("long_axes", {}))
