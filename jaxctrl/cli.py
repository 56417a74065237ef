"""The `jaxctrl` command: run a named experiment, and write its table, figure and results."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import platformdirs
from matplotlib.figure import Figure

from .core._status import RunError
from .examples import _claims, _demos
from .examples._report import Report
from .experiments._storage import save_results
from .experiments._summary import notes_of

EXPERIMENTS: dict[str, Callable[..., Report]] = {
    "regret": _demos.regret,
    "log-regret": _claims.log_regret,
    "unknown-plant": _claims.unknown_plant,
    "model-error": _claims.model_error,
    "movement": _claims.movement,
    "rank": _claims.rank,
    "tune": _demos.tuning,
    "worst-case": _demos.worst_case,
    "duct": _demos.duct,
}


def command() -> int:
    """`main` as a process of its own, which keeps compiled programs for the next."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxctrl"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return main()


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    name = options.named or options.experiment
    sizes = {
        size: getattr(options, size)
        for size in ("steps", "seeds")
        if getattr(options, size) is not None
    }
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.output).close()
    except OSError as error:
        print(
            f"jaxctrl: cannot write to --output {options.output}: {error.strerror}", file=sys.stderr
        )
        return 2
    print(f"{name}: {EXPERIMENTS[name].__doc__}\nCompiling and running...", flush=True)
    try:
        report = EXPERIMENTS[name](**sizes)
    except (ValueError, RunError) as error:
        print(f"jaxctrl: {error}", file=sys.stderr)
        return 2

    print(f"\n{report.table.to_string(float_format=_number)}\n")
    for note in notes_of(report.table):
        print(note)
    for finding, value in report.findings.items():
        print(f"{finding}: {value:.3g}")
    stem = _unused_stem(options.output, name)
    save_results(report.results, f"{stem}.nc")
    figure = Figure(figsize=(8, 5), layout="constrained")
    report.draw(figure)
    figure.savefig(f"{stem}.png", dpi=130)
    print(f"Wrote {stem}.png and {stem}.nc")
    failures = int(report.results.failed.sum()) if "failed" in report.results else 0
    if failures:
        print(f"jaxctrl: {failures} runs failed", file=sys.stderr)
    return int(failures > 0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxctrl", description="Online control experiments in JAX."
    )
    run = parser.add_subparsers(dest="command", required=True).add_parser(
        "run",
        help="run a named experiment",
        epilog="experiments:\n"
        + "\n".join(f"  {name:15}{experiment.__doc__}" for name, experiment in EXPERIMENTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    run.add_argument(
        "experiment",
        nargs="?",
        default="regret",
        choices=EXPERIMENTS,
        metavar="experiment",
        help="default: regret",
    )
    run.add_argument(
        "--experiment",
        dest="named",
        choices=EXPERIMENTS,
        metavar="NAME",
        help="the same, as a flag",
    )
    run.add_argument("--steps", type=_count, help="length of the longest run")
    run.add_argument("--seeds", type=_count, help="number of seeds")
    run.add_argument(
        "--output",
        "-o",
        type=Path,
        default=Path("results"),
        help="folder for the figure and the data (default: results)",
    )
    return parser


def _count(text: str) -> int:
    try:
        value = float(text)
    except ValueError:
        value = 0.0
    if not (value >= 1 and value.is_integer()):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, but is {text!r}")
    return int(value)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _unused_stem(folder: Path, name: str) -> Path:
    """Earlier results are never overwritten."""
    stem = name
    number = 1
    while any((folder / f"{stem}.{suffix}").exists() for suffix in ("png", "nc")):
        number += 1
        stem = f"{name}-{number}"
    return folder / stem
