import numpy as np
import pytest
from scipy import sparse

import betajax as bj
from tests.helpers import KEY, THREE

X = [0.1, 0.2, 0.7, 0.9]
SHARES = [[0.2, 0.3, 0.5], [0.6, 0.1, 0.3]]
COUNTS = bj.DirichletMultinomial()


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([12, 35, 48, 51, 97], {}, r"Row 0, column 0 holds 12,.* from 12 to 97.*bounds=\(0, 100\)"),
        ([[0.1, 0.2], [0.3, -0.4]], {}, r"Row 1, column 1 holds -0.4, which is outside \[0, 1\]"),
        ([5, 11], {"bounds": (0, 10)}, r"holds 11, which is outside \[0, 10\]"),
        ([0.1, np.inf], {}, "Row 1.*infinite"),
        ([0.1, 1e300], {}, r"holds 1e\+300,"),
        ([], {}, "no rows"),
        (np.zeros((3, 0)), {}, "no columns"),
        (np.zeros((2, 2, 2)), {}, r"shape \(N, d\)"),
        (0.5, {}, r"shape \(N, d\)"),
        ([0.1j], {}, "Complex"),
        (sparse.eye(3), {}, "sparse"),
        (X, {"sample_weight": np.ones(7)}, r"shape \(7,\), but x has 4 rows"),
        (X, {"sample_weight": np.zeros(4)}, "Every sample_weight is zero"),
        (X, {"sample_weight": [1, -1, 1, 1]}, "negative in row 1"),
        (X, {"sample_weight": [1, 1, np.nan, 1]}, "not finite in row 2"),
        (X, {"bounds": (1, 0)}, "low < high"),
        (X, {"bounds": [(0, 1)] * 3}, "one pair for each"),
        (X, {"resolution": -1}, "resolution"),
        (X, {"tol": -1}, "tol"),
        (X, {"n_init": 0}, "n_init"),
        (X, {"max_iter": 2.5}, "max_iter"),
        (X, {"shape_prior": (0, 1)}, "shape_prior"),
        (X, {"weight_concentration_prior": 0.5}, "≥ 1"),
        (X, {"labels": [0, 1, 2, -1]}, "labels"),
        (X, {"row_prior": np.zeros((4, 2))}, "positive entry"),
        (X, {"fixed": [True, False]}, "fixed needs init"),
        (X, {"init": THREE}, "init has 3 components"),
        ([0.0, 0.5], {"clean": True}, "clean=True"),
        ([[0.1, np.nan]], {"clean": True}, "column 1 holds NaN.*clean=True"),
        ([[3, 1, 0], [0, 2, 5]], {"family": bj.Dirichlet()}, "sums to 4,.*DirichletMultinomial"),
        ([[0.5, 0.4, 0.08]], {"family": bj.Dirichlet()}, "Row 0 sums to 0.98"),
        ([[1.2, -0.2]], {"family": bj.Dirichlet()}, "outside"),
        (X, {"family": bj.Dirichlet()}, "at least 2 columns"),
        (SHARES, {"family": COUNTS}, "not a whole number. Use Dirichlet"),
        (sparse.csr_array([[0, 1], [-2, 0]]), {"family": COUNTS}, "Row 1, column 0 holds -2,"),
        ([[1, 2]], {"family": COUNTS, "bounds": (0, 9)}, "bounds do not apply"),
        ([[1, 2e12]], {"family": COUNTS}, "largest supported count"),
        ([[1, 2, 3]], {"family": bj.BetaBinomial()}, "successes, failures"),
    ],
)
def test_fit_names_the_fault(x, options, message):
    with pytest.raises(ValueError, match=message):
        bj.fit(KEY, x, 2, **options)


@pytest.mark.parametrize(("width", "k"), [(1, 0), (1, 1.5), (1, 1001), (20_000, 600)])
def test_impossible_or_huge_models_are_refused(width, k):
    with pytest.raises(ValueError, match="components"):
        bj.fit(KEY, np.full((2, width), 0.5), k)


@pytest.mark.parametrize(
    ("weights", "params", "message"),
    [
        ([1], [[2, 3]], r"\(K, d, 2\)"),
        ([0.5, 0.5], [[[2, 3]]], "one weight per component"),
        ([1], [[[2, -3]]], "positive"),
        ([-1], [[[2, 3]]], "negative"),
        ([0], [[[2, 3]]], "no weight is positive"),
    ],
)
def test_a_hand_built_mixture_is_checked(weights, params, message):
    with pytest.raises(ValueError, match=message):
        bj.Mixture(bj.Beta(), weights, params)


def test_wrong_width_and_wrong_types():
    with pytest.raises(ValueError, match=r"1 column\(s\), but the mixture has 2"):
        bj.log_prob(THREE, X)
    with pytest.raises(TypeError, match="instance"):
        bj.fit(KEY, X, 2, family=bj.Beta)
    with pytest.raises(TypeError, match="PRNG key"):
        bj.fit(0, X, 2)
