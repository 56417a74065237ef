import os

# Test processes already fill the cores. This has to come before NumPy loads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

import hypothesis
import jax
import jaxtyping
import numpy as np
import pytest

# Every call within the package has its annotations and array shapes checked.
jaxtyping.install_import_hook("jaxctrl", "beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))")

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Thousands of them would exhaust the process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def strict_and_quick_to_compile(request):
    """Most tests spend their time compiling. Those marked `optimised` compile as users do."""
    quick = "slow" not in request.keywords
    strict = quick and "lenient" not in request.keywords
    jax.config.update("jax_disable_most_optimizations", "optimised" not in request.keywords)
    jax.config.update("jax_numpy_dtype_promotion", "strict" if strict else "standard")
    jaxtyping.config.update("jaxtyping_disable", not strict)
