"""Run the manual's recipe for differential methylation, as it is printed."""

import jax
import numpy as np
import pandas as pd
import pytest

import betajax as bj
from tests.test_docs import BLOCK, ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def screen():
    code, names = BLOCK.findall((ROOT / "docs/recipes.md").read_text("utf-8"))[-1], {}
    with jax.enable_x64(False):  # The manual's readers have JAX's default.
        exec(compile(code, "recipes.md", "exec"), names)
        yield names["test_sites"]


@pytest.mark.parametrize("replicates", [2, pytest.param(4, marks=pytest.mark.extended)])
@pytest.mark.parametrize(("centre", "spread", "depth"), [(1.5, 0.5, 30), (3, 1, 5), (5, 1, 60)])
def test_a_five_percent_test_keeps_its_level(screen, replicates, centre, spread, depth):
    rng = np.random.default_rng(1)
    reads = 10 + rng.geometric(1 / depth, (2000, 2 * replicates))
    means, precisions = rng.uniform(0.1, 0.9, (2000, 1)), rng.lognormal(centre, spread, (2000, 1))
    methylated = rng.binomial(
        reads, rng.beta(means * precisions, (1 - means) * precisions, reads.shape)
    )
    p = screen(methylated, reads, np.arange(2 * replicates) >= replicates)[0]
    print(np.mean(p < 0.05))
    assert 0.03 < np.mean(p < 0.05) < 0.07


def test_every_real_site_gets_a_result_or_a_true_status(screen, data_dir):
    table = pd.read_csv(data_dir / "regression/dss_cpg_counts.csv").fillna(0)[:2000]
    methylated, reads = (table.filter(like=name).to_numpy() for name in ("X_", "N_"))
    p, log_precisions, status = screen(methylated, reads, np.arange(4) >= 2)
    some, total = (counts.reshape(-1, 2, 2).sum(axis=2) for counts in (methylated, reads))
    np.testing.assert_array_equal(np.isfinite(p), (total > 0).all(axis=1))
    finite = ((some > 0) & (some < total)).all(axis=1)
    np.testing.assert_array_equal(
        status, np.where(finite, bj.Status.CONVERGED, bj.Status.SEPARATED)
    )
    assert np.isfinite(log_precisions).all()
