"""A sweep's folder: a manifest that names the experiment, and one whole file per finished batch."""

import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._files import ARRAYS_FORMAT, check_format, load_arrays, save_arrays, write_atomically
from ._batches import Arrays

_MANIFEST = "sweep.json"


class Checkpoints:
    def __init__(self, folder: str | os.PathLike[str], fingerprint: str) -> None:
        self.folder = Path(folder)
        manifest = self.folder / _MANIFEST
        if self.folder.is_file():
            raise ValueError(f"folder {folder} is a file")
        # Hidden files are unfinished writes, or a file browser's.
        present = {path.name for path in self.folder.glob("[!.]*")}
        if not present:
            write_atomically(manifest, json.dumps(dict(jaxctrl_format=ARRAYS_FORMAT, fingerprint=fingerprint)).encode())
        elif not manifest.exists():
            raise ValueError(f"folder {folder} holds other files and no sweep: name an empty or a new folder")
        try:
            found = json.loads(manifest.read_bytes())
        except ValueError as error:
            raise ValueError(f"{manifest} is damaged: {error}") from None
        check_format(found.get("jaxctrl_format"), ARRAYS_FORMAT, manifest)
        if found.get("fingerprint") != fingerprint:
            raise ValueError(
                f"folder {folder} holds a different experiment: its function, axes, precision, backend or library "
                "versions differ. Name another folder"
            )

    def finished(self) -> Iterator[tuple[np.ndarray, Arrays]]:
        for path in sorted(self.folder.glob("batch-*.npz")):
            arrays = load_arrays(path)
            yield arrays.pop("points"), {name.removeprefix("."): values for name, values in arrays.items()}

    def add(self, points: np.ndarray, results: Arrays) -> None:
        named = {f".{name}": values for name, values in results.items()}
        save_arrays(self.folder / f"batch-{uuid.uuid4().hex}.npz", named | {"points": points})
