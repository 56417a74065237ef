"""The classes of filters that a comparison's regret may be against, and their names."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..controllers._builders import drc
from ..controllers._drc import PlainDRC
from ..core._controller import Controller
from ..domains._domain import Domain
from ..evaluation._hindsight import comparator_filters
from ..evaluation._task import Task
from ..systems._linear_controller import LinearController
from ..systems._plant import is_linear
from ._storage import describe


class Comparator(NamedTuple):
    filters: PlainDRC
    name: str


def comparators_for(
    task: Task, controllers: Mapping[str, Controller[Any]], comparator: object
) -> list[Comparator]:
    """The one that was asked for, or else each class among the rivals once, in an order of their
    own.
    """
    if isinstance(comparator, str):
        if comparator not in controllers:
            raise ValueError(
                f"comparator must be a DRC controller or one of {list(controllers)}, not "
                f"{comparator!r}"
            )
        comparator = controllers[comparator]
    rivals = {
        str(name): rival
        for name, rival in controllers.items()
        if rival.comparator_class() is not None
    }
    if comparator is None and not rivals and is_linear(task.plant):
        comparator = drc(task.plant, task.cost)
    if comparator is not None or not rivals:
        filters = comparator_filters(task, comparator)
        return [Comparator(filters, _name_of(filters))]

    classes: dict[str, tuple[str, PlainDRC]] = {}
    refusals = []
    for name in sorted(rivals):
        try:
            filters = comparator_filters(task, rivals[name])
        except (
            ValueError
        ) as refusal:  # Its best filter cannot be found, but another class's may be.
            refusals.append(refusal)
        else:
            classes.setdefault(
                json.dumps(describe((filters.nominal, filters.features, filters.domain))),
                (name, filters),
            )
    if not classes:
        raise refusals[0]
    found = [classes[key] for key in sorted(classes)]
    names = [_name_of(filters) for _, filters in found]
    return [
        Comparator(filters, name if names.count(name) == 1 else f"{name}, as in {rival}")
        for name, (rival, filters) in zip(names, found, strict=True)
    ]


def _name_of(filters: PlainDRC) -> str:
    features = filters.features
    name = f"best {features.memory}-tap filter"
    if features.basis is not None:
        name = f"best filter of {features.memory} mixtures of {features.lags} lags"
    extras = ["the reference"] * (features.reference is not None) + ["a bias"] * (
        features.bias is not None
    )
    if extras:
        name += f" with {' and '.join(extras)}"
    return f"{name}, {_constraint(filters.domain)}, {_feedback(filters.nominal)}"


def _constraint(domain: Domain) -> str:
    if not domain.constrains:
        return "unconstrained"
    settings = describe(domain)
    kind = settings.pop("type")
    sizes = [f"{name} {value:.6g}" for name, value in settings.items() if isinstance(value, float)]
    return f"{kind} of {', '.join(sizes)}" if sizes else f"within a {kind}"


def _feedback(nominal: LinearController) -> str:
    if len(nominal.A):
        return "on a dynamic nominal controller"
    return "on a static nominal controller" if np.any(nominal.D) else "with no nominal feedback"
