"""What a sweep's files say about the experiment that wrote them."""

import dataclasses
import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import equinox
import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
import optax
import scipy

from .._backend import platform_name
from ..core._files import FORMAT
from ._layout import Layout, Output

Json = dict[str, Any]

_LONGEST_IN_A_BATCH = 1024  # Values of an irregular axis. A longer one is there by its hash.


def _hash_of_source() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


# At import, since an upgrade may replace the files under a program that is running.
_SOURCE = _hash_of_source()


def library_versions() -> dict[str, str]:
    """The versions that can change a program.

    Releases of jaxctrl may share a number, so its source counts too.
    """
    libraries = dict(
        jax=jax, jaxlib=jaxlib.version, equinox=equinox, optax=optax, numpy=np, scipy=scipy
    )
    versions = {name: library.__version__ for name, library in libraries.items()}
    return dict(jaxctrl=version("jaxctrl"), jaxctrl_source=_SOURCE, **versions)


@dataclasses.dataclass(frozen=True)
class Record:
    """An experiment, in JSON's terms. Every batch holds one."""

    axes: list[Json]
    outputs: list[Json]
    x64: bool
    backend: str
    mesh: str
    versions: dict[str, str]
    fingerprint: str

    @staticmethod
    def of(layout: Layout, fingerprint: str) -> "Record":
        mesh = jax.sharding.get_abstract_mesh()
        return Record(
            axes=[dict(name=name, **_brief(values)) for name, values in layout.coordinates.items()],
            outputs=[
                dict(name=name, shape=list(output.shape), dtype=output.dtype.name, role=output.role)
                for name, output in layout.outputs.items()
            ],
            x64=bool(jax.enable_x64.value),
            backend=platform_name(),
            mesh="" if mesh.empty else f"{dict(mesh.shape)}, explicit {list(mesh.explicit_axes)}",
            versions=library_versions(),
            fingerprint=fingerprint,
        )

    @staticmethod
    def parse(found: Json, path: Path) -> "Record":
        try:
            return Record(**{field.name: found[field.name] for field in dataclasses.fields(Record)})
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it lacks {error}") from None

    def text(self, layout: Layout | None = None) -> str:
        """As JSON. Given the layout, it lists the long axes too."""
        extra = {}
        if layout is not None:
            hashed = [axis["name"] for axis in self.axes if "sha256" in axis]
            extra["long_axes"] = {name: layout.coordinates[name].tolist() for name in hashed}
        return json.dumps(dict(jaxctrl_format=FORMAT, **vars(self), **extra))

    @property
    def setup(self) -> str:
        """Under one setup, one experiment has one fingerprint."""
        return hashlib.sha256(
            json.dumps([self.versions, self.mesh], sort_keys=True).encode()
        ).hexdigest()[:16]

    def difference(self, stored: "Record") -> str | None:
        """What shows, without running anything, that the stored experiment is another one."""
        if stored.axes != self.axes:
            return (
                f"its axes are {_summary(stored.axes)}, and these differ in names, order or values"
            )
        if stored.x64 != self.x64:
            return f"its precision differs: it ran with x64 {'on' if stored.x64 else 'off'}"
        if stored.backend != self.backend:
            return f"it ran on the backend {stored.backend}"
        if stored.outputs != self.outputs:
            return f"its outputs are {stored.outputs}, but fn's are {self.outputs}"
        if stored.setup == self.setup and stored.fingerprint != self.fingerprint:
            return "its function, or a value that goes into it, differs"
        return None

    def has_axes(self, coordinates: dict[str, np.ndarray]) -> bool:
        return self.axes == [
            dict(name=name, **_brief(values)) for name, values in coordinates.items()
        ]

    def layout(self, long_axes: dict[str, Any]) -> Layout:
        coordinates = {}
        for axis in self.axes:
            name = axis["name"]
            if "step" in axis:
                coordinates[name] = axis["start"] + axis["step"] * np.arange(axis["size"])
            elif "values" in axis or name in long_axes:
                coordinates[name] = np.array(
                    axis["values"] if "values" in axis else long_axes[name]
                )
            else:
                raise ValueError(
                    f"the values of the axis {name} were lost with the folder's manifest: pass "
                    "the axes"
                )
        outputs = {
            each["name"]: Output(tuple(each["shape"]), jnp.dtype(each["dtype"]), each["role"])
            for each in self.outputs
        }
        return Layout(coordinates, outputs)


def _brief(values: np.ndarray) -> Json:
    """A coordinate in a size that does not grow with the sweep, since every batch repeats it."""
    if len(values) <= _LONGEST_IN_A_BATCH:
        return dict(size=len(values), values=values.tolist())
    if values.dtype.kind == "i":
        steps = np.diff(values.astype(np.int64))
        if (steps == steps[0]).all():
            return dict(size=len(values), start=int(values[0]), step=int(steps[0]))
    return dict(
        size=len(values), sha256=hashlib.sha256(json.dumps(values.tolist()).encode()).hexdigest()
    )


def _summary(axes: list[Json]) -> str:
    return ", ".join(f"{axis['name']} ({axis['size']} values)" for axis in axes)
