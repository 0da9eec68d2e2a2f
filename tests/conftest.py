import os
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from betajax.runtime import store

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# Most tests run each program a few times on little data, so optimising does not pay.
jax.config.update("jax_disable_most_optimizations", True)
COMPUTE_MUCH = {
    *(
        "test_binomial",
        "test_cell_likelihood",
        "test_copula",
        "test_counts",
        "test_dependent_cells",
    ),
    *("test_recipes", "test_scale", "test_search", "test_segmentation", "test_stored_programs"),
    "test_stress",
}
EXTENDED = (
    "finite_and_true[MultivariateBeta()-float64",
    "finite_and_true[DirichletMultinomial()-float64",
    "test_every_copula_outcome_is_finite[float64]",
    *(f"scikit_learns_checks[{name}(" for name in ("MultivariateBeta", "Copula", "Dirichlet")),
    "scikit_learns_checks[Pairs(",
    "test_a_shared_correlation_is_the_maximum",
    "test_multivariate_beta_recovers_its_shapes_beside_ones[shapes1]",
    "test_the_copula_gives_a_box_its_probability",
    "test_no_component_stands_for_one_investment",
    "test_a_pile_in_a_column_without_clusters",
    "test_dependent_columns_keep_their_shapes_beside_a_pile",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keep the tests' programs out of the user's cache. Workers inherit the directory."""
    if store.VARIABLE not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="betajax-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ[store.VARIABLE] = folder.name


def pytest_itemcollected(item):
    if "data_dir" in item.fixturenames:
        item.add_marker("real_data")
    if any(part in item.name for part in EXTENDED):
        item.add_marker("extended")


@pytest.fixture(scope="session")
def data_dir():
    if "BETAJAX_DATA" not in os.environ:
        pytest.skip("BETAJAX_DATA is not set")
    return Path(os.environ["BETAJAX_DATA"])


@pytest.fixture(autouse=True, scope="module")
def _optimise_where_it_pays(request):
    quick = request.config.option.markexpr == "not slow"
    jax.config.update(
        "jax_disable_most_optimizations", quick or request.path.stem not in COMPUTE_MUCH
    )


@pytest.fixture(autouse=True)
def _bound_compiled_programs():
    """Free compiled programs before they use up the memory maps that Linux allows a process."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
