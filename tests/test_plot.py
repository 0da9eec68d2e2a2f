import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from betajax import BetaMixture, Criteria, Intervals, Selection, find_cells, plot
from betajax.cells.detection import measure_cells
from betajax.families import Beta, BetaBinomial, Dirichlet, DirichletMultinomial
from betajax.fitting.result import FitResult, Status
from betajax.mixture import Mixture

WEIGHTS, SHAPES = np.array([0.6, 0.4]), np.array([[0.2, 3], [30, 20]])
PILED = Mixture(Beta(), WEIGHTS, SHAPES[:, None], bounds=(0, 100))


@pytest.fixture
def ax():
    return Figure().subplots()


def draws(n=20_000):
    rng = np.random.default_rng(0)
    return rng.beta(*SHAPES[rng.choice(2, n, p=WEIGHTS)].T)


def rounded():
    x = draws().round(2)
    return PILED.replace(cells=measure_cells(x[:, None], None, PILED.cells, None)), 100 * x


def lines(ax):
    return {line.get_label(): line.get_xydata().T for line in ax.lines}


def result(status=Status.CONVERGED):
    return FitResult(PILED, -1.0, 3, np.int32(status), np.array([-9, -2, -1, np.nan]), np.zeros(2))


def test_histogram_of_rounded_data_with_a_pile(ax):
    mixture, x = rounded()
    assert plot.histogram(mixture, pd.DataFrame({"share": x}), ax=ax) is ax
    assert ax.get_xlabel() == "share"
    at, density = lines(ax)["mixture"]
    assert_allclose(density, stats.beta.pdf(at[:, None], *SHAPES.T, scale=100) @ WEIGHTS)
    cut = lines(ax)["threshold"][0, 0]
    assert_allclose(*WEIGHTS * stats.beta.pdf(cut, *SHAPES.T, scale=100))
    heights, edges, _ = ax.patches[0].get_data()
    assert_allclose(heights @ np.diff(edges), 1)
    assert_allclose(edges[1:-1] % 1, 0.5)
    assert heights[1:].max() < ax.get_ylim()[1] < 2.5 * heights[1:].max() < heights[0]
    assert ax.texts[0].get_text() == f"↑ {100 * np.mean(x < edges[1]):.3g}%"


@pytest.mark.parametrize(
    "shapes", [[[0.05, 0.05], [1, 1]], [[1e-6, 1e15], [1e15, 1e-6]], [[1e15, 1e15], [1e-6, 1e-6]]]
)
@pytest.mark.parametrize("x", [None, [0, 0, 1], [0.5, 0.5, np.nan]])
def test_extreme_components_and_data_keep_the_axes_finite(ax, shapes, x):
    plot.histogram(Mixture(Beta(), WEIGHTS, np.array(shapes)[:, None]), x, ax=ax)
    assert 0 <= ax.get_xlim()[0] < ax.get_xlim()[1] <= 1
    assert 0 < ax.get_ylim()[1] < np.inf


def test_weights_act_as_repeats(ax):
    plot.histogram(PILED, [10, 50, 60, -7], sample_weight=[2, 1, 1, 0], ax=ax)
    plot.histogram(PILED, [10, 10, 50, 60], ax=ax)
    assert_array_equal(*(patch.get_data().values for patch in ax.patches))


def test_pp_is_straight_only_for_the_true_model(ax):
    rng = np.random.default_rng(1)
    trials = rng.integers(1, 20, 20_000)
    successes = rng.binomial(trials, draws())
    counts = Mixture(BetaBinomial(), WEIGHTS, SHAPES[:, None])
    for model, x, fits in [
        (*rounded(), True),
        (result(), 100 * draws(), True),
        (counts, np.c_[successes, trials - successes], True),
        (PILED.replace(weights=[0.4, 0.6]), 100 * draws(), False),
    ]:
        expected, observed = plot.pp(model, x, ax=ax).lines[-1].get_data()
        assert (abs(observed - expected).max() < 0.012) == fits


def assert_encloses(ax, points):
    enclosed = [path.contains_points(points).mean() for path in ax.collections[-1].get_paths()]
    assert_allclose(enclosed, [0.95, 0.8, 0.5, 0.25], atol=0.03)


def test_contours_enclose_their_mass_in_the_chosen_columns(ax):
    shapes = np.array([[4, 9], [0.3, 0.3], [900, 300]])
    x = 10 * np.random.default_rng(0).beta(*shapes.T, (6000, 3))
    mixture = Mixture(Beta(), [1], [shapes], bounds=(0, 10))
    assert plot.contours(mixture, x, columns=(2, 0), ax=ax) is ax
    assert len(ax.collections[0].get_offsets()) == 5000
    assert_encloses(ax, x[:, [2, 0]])


def test_ternary_of_counts(ax):
    mixture = Mixture(DirichletMultinomial(), [1], [[8, 3, 5]])
    assert plot.ternary(mixture, [[0, 7, 0]], ax=ax) is ax
    assert_allclose(ax.collections[0].get_offsets(), [[1, 0]])
    _, second, third = np.random.default_rng(0).dirichlet([8, 3, 5], 6000).T
    assert_encloses(ax, np.c_[second + third / 2, third * 0.75**0.5])


def test_criteria_and_history(ax):
    fits = (result(Status.DEGENERATE), result(), result())
    selection = Selection(fits[2], 2, (3, 1, 2), fits, Criteria(*[np.array([-99.0, 50, 10])] * 5))
    assert plot.criteria(selection, ax=ax) is ax
    assert_array_equal(lines(ax)["bic"], [[1, 2, 3], [40, 0, np.nan]])
    assert_array_equal(lines(ax)["degenerate"], [[3], [0]])
    assert 40 < ax.get_ylim()[1] < 100

    pyplot.switch_backend("agg")
    new = plot.history(selection)
    assert_array_equal(new.lines[0].get_data(), [[1, 2, 3], [-9, -2, -1]])
    pyplot.close(new.figure)


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: plot.histogram(PILED, [1, 200]), ValueError, "outside"),
        (lambda: plot.histogram(PILED, [np.nan]), ValueError, "no values"),
        (lambda: plot.histogram(PILED.replace(weights=[np.nan] * 2)), ValueError, "not finite"),
        (lambda: plot.histogram([1, 2]), TypeError, "Expected a Mixture"),
        (lambda: plot.contours(PILED), ValueError, "column must be below 1"),
        (lambda: plot.contours(Mixture(Dirichlet(), [1], [[1, 2, 3]])), ValueError, "ternary"),
        (lambda: plot.ternary(PILED), ValueError, "3 parts"),
        (lambda: plot.criteria(result()), TypeError, "Selection"),
        (lambda: plot.histogram(BetaMixture()), ValueError, "no mixture_"),
        (lambda: plot.criteria(BetaMixture()), ValueError, "auto"),
        (lambda: plot.history(PILED), TypeError, "FitResult"),
    ],
)
def test_bad_arguments(draw, error, message):
    with pytest.raises(error, match=message):
        draw()


@pytest.mark.slow
def test_an_estimator_is_drawn_as_its_results_are():
    model = BetaMixture("auto", max_components=2, random_state=0).fit(draws(500)[:, None])
    for draw in plot.histogram, plot.criteria, plot.history:
        found, expected = (draw(m, ax=Figure().subplots()) for m in (model, model.selection_))
        assert_array_equal(found.lines[0].get_xydata(), expected.lines[0].get_xydata())


def test_counts_with_one_total_get_a_bar_each(ax):
    successes = np.arange(21)
    plot.histogram(
        Mixture(BetaBinomial(), [1], [[[1, 1]]]), np.c_[successes, 20 - successes], ax=ax
    )
    assert_allclose(ax.patches[0].get_data().values[1:-1], 20 / 21)


def test_columns_by_name(ax):
    mixture = Mixture(Beta(), [1], [[[2, 9], [9, 2]]])
    frame = pd.DataFrame({"low": [0.1, 0.2], "high": [0.8, 0.9]})
    assert plot.histogram(mixture, frame, column="high", ax=ax).get_xlim()[0] > 0.7
    with pytest.raises(ValueError, match=r"no column 'hihg'.*'low', 'high'"):
        plot.pp(mixture, frame, column="hihg")


READS = Mixture(BetaBinomial(), [1], [[[2, 9], [9, 2]]])
HITS = pd.DataFrame({"early": [1, 3, 0], "late": [9, 4, 5]})


@pytest.mark.parametrize("trials", [10, [10, 20, 5], [[4, 10], [6, 5], [2, 8]]])
def test_flat_tables_and_trials_are_drawn_as_pairs_of_counts(trials):
    totals = np.reshape(trials, (3, -1)) if np.ndim(trials) else trials
    pairs = np.stack([HITS, totals - HITS], axis=-1)
    flat = pd.DataFrame(pairs.reshape(3, 4), columns=["early", "early misses", "late", "misses"])

    def drawn(x, column, **options):
        bars, check, plane = Figure().subplots(3)
        plot.histogram(READS, x, column=column, ax=bars, **options)
        plot.pp(READS, x, column=column, ax=check, **options)
        plot.contours(READS, x, columns=(0, column), ax=plane, **options)
        assert_allclose(sorted(plane.collections[0].get_offsets().tolist()), shares, rtol=1e-14)
        return np.r_[bars.patches[0].get_data().values, check.lines[-1].get_ydata()]

    shares = sorted((HITS / totals).to_numpy().tolist())
    expected = drawn(pairs, 1)
    assert_array_equal(drawn(flat, "late"), expected)
    assert_array_equal(drawn(flat.to_numpy(), 1), expected)
    assert_array_equal(drawn(HITS, "late", trials=trials), expected)


@pytest.mark.parametrize(
    ("model", "x", "trials", "message"),
    [
        (READS, HITS, None, "needs 4.*pass trials="),
        (READS, HITS, [10, 10], "one per row"),
        (READS, HITS, 8, "Row 0, column 1 has more successes"),
        (READS, np.ones((3, 2, 2)), 8, "x holds successes"),
        (READS, None, 8, "its successes"),
        (PILED, [1, 2], 8, "needs a BetaBinomial"),
    ],
)
def test_bad_tables_of_counts(model, x, trials, message):
    with pytest.raises(ValueError, match=message):
        plot.histogram(model, x, trials=trials)


def test_a_point_mass_is_a_pin_and_leaves_the_pp_plot_straight():
    rng = np.random.default_rng(0)
    x = np.choose(rng.choice(3, 20_000, p=[0.1, 0.2, 0.7]), [0, 0.5, rng.beta(2, 5, 20_000)])
    cells = find_cells(x)
    masses = np.where(cells.piles[None, ..., 0] == 0, 0.1, 0.2)
    mixture = Mixture(Beta(), [1.0], [[[2, 5]]], cells, masses=masses)
    ax = plot.histogram(mixture, x)
    assert {"10%", "20%"} <= {text.get_text() for text in ax.texts}
    grid, curve = ax.lines[0].get_data()
    assert_allclose(curve, 0.7 * stats.beta.pdf(grid, 2, 5))
    assert_allclose(*plot.pp(mixture, x).lines[1].get_data(), atol=0.01)


def test_intervals_are_spread_over_their_range():
    mixture, bins = Mixture(Beta(), [1.0], [[[1, 1]]]), Intervals([0, 0.2], [0.2, 1])
    (bars,) = plot.histogram(mixture, bins, sample_weight=[1, 4]).patches
    assert_allclose(bars.get_data().values, 1)
    line = plot.pp(mixture, bins, sample_weight=[1, 4]).lines[1]
    assert_allclose(*line.get_data(), atol=1e-9)
