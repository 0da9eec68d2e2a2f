"""Cells that no approximation can stand for, and fractions in disguise, against simulation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betajax as bj
from experiments.benchmarks.rounding import narrow_mixture, record
from tests.helpers import KEY

extended = pytest.mark.extended


def percentages(truth, keep_sums=False, n=200_000):
    return record(np.asarray(bj.sample(KEY, truth, n)[0]), 100, keep_sums)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keep_sums"),
    [
        (bj.MultivariateBeta(), False),
        pytest.param(bj.Dirichlet(), False, marks=extended),
        pytest.param(bj.Dirichlet(), True, marks=extended),
        pytest.param(bj.CopulaBeta(), False, marks=extended),
    ],
)
def test_a_component_of_half_a_step_keeps_its_shapes(family, keep_sums):
    truth = narrow_mixture(family, 0.005, seed=0)
    fitted = bj.fit(KEY, percentages(truth, keep_sums), 1, family=family).mixture
    assert fitted.cells.grid.tolist() == [100, keep_sums]
    assert_allclose(*(jax.tree.leaves(each.params)[0] for each in (fitted, truth)), rtol=0.02)


@pytest.mark.slow
@extended
def test_a_sweep_and_a_fit_over_chunks_find_a_narrow_component_beside_a_wide_one(tmp_path):
    family, shapes = bj.Dirichlet(), np.array([[2, 5, 3], [4000, 2500, 1500]])
    x = percentages(bj.Mixture(family, [0.4, 0.6], shapes))
    chosen = bj.select(KEY, x, [1, 2, 3], family=family)
    streamed = bj.fit(KEY, bj.Chunks(lambda: np.split(x, 2)), 2, family=family)
    for fitted in chosen.best.mixture, streamed.mixture:
        assert_allclose(fitted.params, shapes, rtol=0.02)
    bj.save(tmp_path / "narrow.json", fitted)
    traced = jax.jit(bj.log_likelihood)(bj.load(tmp_path / "narrow.json"), x[:500])
    assert_allclose(traced, bj.log_likelihood(fitted, x[:500]), atol=0.1)


@pytest.mark.slow
@extended
def test_a_traced_fit_says_when_it_needs_cells():
    family = bj.Dirichlet()
    wide = np.random.default_rng(0).dirichlet([5, 3, 4], 4000)
    narrow = percentages(narrow_mixture(family, 0.005, seed=0), n=4000)
    batch = np.stack([wide, wide.round(2), record(wide, 5, keep_sums=True), narrow])
    statuses = jax.jit(jax.vmap(lambda x: bj.fit(KEY, x, 1, family=family).status))(batch)
    assert statuses.tolist() == [bj.Status.CONVERGED] * 2 + [bj.Status.NEEDS_CELLS] * 2
    eager = bj.fit(KEY, narrow, 1, family=family).mixture
    traced = jax.jit(lambda x: bj.fit(KEY, x, 1, family=family, cells=eager.cells))(narrow)
    assert traced.status == bj.Status.CONVERGED
    assert_allclose(traced.mixture.params, eager.params, rtol=0.01)


def test_the_lattice_rewards_no_component_for_shrinking_inside_a_cell():
    x = np.array([[0.5, 0.3, 0.2]])
    cells = bj.find_cells(
        np.r_[x, x[:, ::-1], np.roll(x, 1)], family=bj.Dirichlet(), resolution=0.01
    )
    cells = cells._replace(grid=np.array([100.0, 0]))
    # The cell is a hexagon, with three quarters of the area of a square step.
    found = [
        bj.log_likelihood(bj.Mixture(bj.Dirichlet(), [1.0], total * x, cells), x)
        for total in (1e6, 1e8, 1e12)
    ]
    assert_allclose(found, -np.log(0.75e-4), atol=0.01)


@pytest.mark.slow
def test_coarse_parts_beside_missing_ones_have_the_share_of_draws_that_round_to_them():
    shapes = [0.4, 6, 2, 0.7]
    x = record(np.random.default_rng(0).dirichlet(shapes, 1_000_000), 4, keep_sums=False)
    mixture = bj.Mixture(
        bj.Dirichlet(), [1.0], [shapes], bj.find_cells(x[:2000], family=bj.Dirichlet())
    )
    _, firsts, counts = np.unique(x[:, :2] @ [1, 10], return_index=True, return_counts=True)
    x[:, 2:], common = np.nan, counts > 5000
    found = [bj.log_likelihood(mixture, [row]) for row in x[firsts[common]]]
    assert_allclose(np.exp(found) / 16, counts[common] / len(x), rtol=0.04)


@pytest.mark.slow
@extended
@pytest.mark.parametrize("keep_sums", [False, True])
def test_twenty_coarse_parts_keep_their_shapes(keep_sums):
    shapes = np.linspace(2, 8, 20)
    x = record(np.random.default_rng(0).dirichlet(shapes, 30_000), 20, keep_sums)
    fitted = bj.fit(KEY, x, 1, family=bj.Dirichlet(), resolution=0.05).mixture
    assert fitted.params.sum() == pytest.approx(shapes.sum(), rel=0.02)


def fractions(fewest, most, shapes, seed=0):
    rng = np.random.default_rng(seed)
    trials = rng.integers(fewest, most + 1, 2000)
    return rng.binomial(trials, rng.beta(*shapes, 2000)) / trials


@pytest.mark.parametrize("shapes", [(2, 3), (6, 2), (0.5, 0.5)])
@pytest.mark.parametrize(
    ("fewest", "most", "decimals"),
    [(2, 3, 2), (3, 14, 2), (3, 20, 2), (2, 5, 2), (2, 4, 9), (4, 5, 9)],
)
def test_fractions_are_recognised_with_two_decimals_or_few_trials(fewest, most, decimals, shapes):
    (n_steps,) = bj.find_cells(fractions(fewest, most, shapes).round(decimals)).coarsened
    assert abs(n_steps - 1.7 * most**0.5) < 1


@pytest.mark.slow
@extended
@pytest.mark.parametrize(("fewest", "most"), [(3, 14), (2, 5)])
def test_fractions_with_two_decimals_are_few_clusters(fewest, most):
    x = fractions(fewest, most, (2, 3)).round(2)[:, None]
    with pytest.warns(UserWarning, match="holds fractions"):
        assert bj.BetaMixture("auto", random_state=0).fit(x).n_components_ <= 2


@pytest.mark.parametrize("seed", range(8))
def test_percentages_are_not_taken_for_fractions(seed):
    rng = np.random.default_rng(seed)
    exact = stats.beta.rvs(*10 ** rng.uniform(-0.3, 1.3, 2), size=(2000, 1), random_state=rng)
    heaped = rng.choice([100, 20, 10, 4], (2000, 1))
    x = np.hstack([(exact * n).round() / n for n in (100, heaped, 6, 7, 12, 36, 60)])
    assert bj.find_cells(x.round(2)).coarsened is None
