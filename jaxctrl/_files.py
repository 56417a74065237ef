"""What every stored format shares."""

import os
import uuid
from pathlib import Path
from typing import Any


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """A reader sees the old file or the whole new one, even if this process is killed."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_format(found: Any, supported: int, path: Any) -> None:
    if found is None:
        raise ValueError(f"{path} has no jaxctrl format version, so it is not this kind of file")
    if int(found) > supported:
        raise ValueError(f"{path} has format {found}, but this jaxctrl reads up to format {supported}: upgrade it")
