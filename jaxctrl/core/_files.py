"""Files that appear whole or not at all, and carry a format version."""

import contextlib
import io
import os
import stat
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import SupportsInt

import numpy as np

FilePath = str | os.PathLike[str]

FORMAT = 2  # Of every kind of file.


class LaterFormat(ValueError):
    """A file that is sound, but that only a later jaxctrl can read."""


def write_atomically(path: FilePath, data: bytes) -> None:
    """A reader sees the old file or the whole new one, even if this process is killed.

    As with a plain write, a symbolic link is followed and an existing file keeps its mode.
    """
    target = Path(os.path.realpath(path))
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):
        raise ValueError(f"path must name a file, but {path} is a folder or a device")
    with _partial_beside(target, data, mode) as partial:
        partial.replace(target)


def write_once(path: Path, data: bytes) -> None:
    """Write the whole file unless it exists. Of writers that race, exactly one succeeds."""
    with _partial_beside(path, data, None) as partial, contextlib.suppress(FileExistsError):
        os.link(partial, path)


@contextlib.contextmanager
def _partial_beside(path: Path, data: bytes, mode: int | None) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            if mode is not None:  # Before the data, which may be private.
                partial.chmod(stat.S_IMODE(mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def check_format(found: SupportsInt | None, path: FilePath) -> int:
    """The file's format, if this version can read it."""
    if found is None:
        raise ValueError(f"{path} has no jaxctrl format version, so it is not this kind of file")
    if int(found) > FORMAT:
        raise LaterFormat(
            f"{path} has format {found}, but this jaxctrl reads up to format {FORMAT}: upgrade it"
        )
    return int(found)


def save_arrays(path: FilePath, arrays: Mapping[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, jaxctrl_format=FORMAT, **arrays)
    write_atomically(path, buffer.getvalue())


def load_arrays(path: FilePath) -> dict[str, np.ndarray]:
    return load_versioned(path)[1]


def load_versioned(path: FilePath) -> tuple[int, dict[str, np.ndarray]]:
    """The file's format, and its arrays."""
    with open(path, "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file)
            # Without the suffix, an array called x.npy would read as the array x.
            arrays = {name: archive[f"{name}.npy"] for name in archive.files}
        except (zipfile.BadZipFile, ValueError, EOFError, KeyError) as error:
            raise ValueError(f"{path} is damaged, or is not a file of arrays: {error}") from None
    version = check_format(arrays.pop("jaxctrl_format", None), path)
    arrays.pop(
        "allow_pickle", None
    )  # Before 2.2, NumPy wrote this option into format 1 files as an array.
    return version, arrays
