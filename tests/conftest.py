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
    *("test_stress", "test_stress_models"),
}
EXTENDED = (
    "test_stress.py",
    *(f"scikit_learns_checks[{name}(" for name in ("MultivariateBeta", "Copula", "Dirichlet")),
    *(f"scikit_learns_checks[{name}(" for name in ("Pairs", "Counts", "MixtureClassifier")),
    "test_every_way_to_fit_",
    "test_page[pipelines.md]",
    "test_page[counts.md]",
    "test_page[conjugate.md]",
    "test_page[custom.md]",
    "test_page[data.md]",
    "test_derivatives_in_rounded_values_match_finite_differences",
    "test_default_fit_does_as_well_as_one_started_at_the_truth[20]",
    "test_quantiles_and_their_derivatives",
    "test_intervals_cover_the_truth",
    "test_em_step_never_lowers_the_likelihood",
    # The search
    "test_default_fit_does_as_well_as_one_started_at_the_truth[3]",
    "test_a_wide_background_is_one_component",
    "test_message_length_finds_the_true_number_of_separated_components",
    "test_components_of_unlike_widths_are_found[U and J]",
    "test_labels_overrule_the_order_of_a_warm_start",
    "test_ten_counts_in_three_hundred_classes",
    # Copulas
    "test_fit_with_ties_edges_and_a_constant_column",
    "test_log_likelihood_integrates_over_the_edge_cell",
    "test_em_steps_rise_to_the_penalised_optimum",
    "test_a_shared_correlation_is_the_maximum",
    "test_a_table_of_levels_gives_the_statistics_of_the_grid",
    "test_colours_of_one_grey_level_with_the_defaults",
    "test_float32_fits_edge_values_as_float64_does",
    "test_large_8_bit_data_keeps_its_weights",
    "test_online_steps_settle_on_strong_correlations",
    "test_shrinkage_keeps_few_rows_and_equal_columns_sound",
    "test_the_copula_gives_a_box_its_probability",
    "test_the_copula_keeps_its_correlations_on_a_five_point_scale",
    # Rounding and piles
    "test_the_cells_of_a_grid_add_up_to_one",
    "test_one_component_is_the_maximum_of_the_interval_likelihood[shapes2-6]",
    "test_a_pile_in_a_column_without_clusters",
    "test_clusters_are_found_with_a_fifth_of_the_values_missing",
    "test_coarse_compositions_give_their_shapes",
    "test_dependent_columns_keep_their_shapes_beside_a_pile",
    "test_fractions_with_varying_denominators_are_few_clusters",
    "test_multivariate_beta_recovers_its_shapes_beside_ones",
    "test_multivariate_beta_maximises_the_likelihood_of_a_coarse_scale",
    "test_no_component_stands_for_one_investment",
    "test_rounded_zeros_get_no_dirichlet_component",
    "test_unequal_bins_reach_the_maximum",
    "test_a_component_of_half_a_step_keeps_its_shapes[family0-False]",
    "test_a_long_run_on_ties_gives_no_nan",
    "test_one_component_is_the_maximum_of_the_interval_likelihood[shapes1-4]",
    "test_structural_zeros_use_up_no_components",
    "test_the_peaks_of_clusters_on_a_coarse_scale_get_no_masses",
    # Large data
    "test_grid_search_in_two_processes",
    "test_a_sweep_on_rounded_float32_values",
    "test_chunks_and_memory_maps_reach_the_optimum",
    "test_twelve_arrays_of_thousands_of_probes_fit_with_their_gaps",
    "one_loop_on_any_number_of_cores",
    "test_a_bare_vmap_uses_threads",
    "test_estimators_jit_and_chunks_on_two_devices",
    "test_twins_beats_the_published_fit",
    "test_two_processes_with_two_devices_each",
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
    if any(part in item.nodeid for part in EXTENDED):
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
