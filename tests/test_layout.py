"""The rules of docs/contributing.md, and the promise that eager calls are compiled whole, once."""

import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import betajax as bj
from betajax import programs
from tests.helpers import KEY, THREE, draw

PACKAGE = Path(bj.__file__).parent
BOTTOM_UP = """
    special programs tracing simplex blocks cells families validation weighting double_precision
    options sharding chunks
    mixture prediction em coordinates information online marginals conjugate fitting uncertainty
    scoring selection segmentation io plot estimators __init__
"""


def test_imports_point_down():
    ranks = {name: rank for rank, name in enumerate(BOTTOM_UP.split())}
    for path in PACKAGE.rglob("*.py"):
        own, source = (
            path.relative_to(PACKAGE).parts[0].removesuffix(".py"),
            path.read_text("utf-8"),
        )
        for name in re.findall(r"^ *from betajax(?:\.| import )(\w+)", source, re.MULTILINE):
            assert ranks[name] <= ranks[own], f"{path} imports {name}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        *(bj.log_prob, bj.log_likelihood, bj.responsibilities, bj.e_step, bj.em_step),
        *(bj.criteria, bj.standard_errors, bj.cdf, bj.ppf),
        lambda mixture, x: bj.online_step(mixture, None, x),
        lambda mixture, x: bj.sample(KEY, mixture, len(x)),
        lambda mixture, x: bj.covariance(mixture),
        lambda mixture, x: bj.thresholds(mixture, column=1),
        lambda mixture, x: bj.conjugate.credible_interval(1, x),
        lambda mixture, x: bj.conjugate.posterior_mean(1, x),
    ],
)
def test_an_eager_call_is_compiled_whole_and_once(call, caplog):
    def compilations(mixture, x):
        caplog.clear()
        with jax.log_compiles():
            call(mixture, x)
        return sum(message.startswith("Compiling") for message in caplog.messages)

    jax.clear_caches()
    assert 1 <= compilations(THREE, draw(THREE, 77)) <= 2
    assert compilations(THREE.replace(weights=np.ones(3)), draw(THREE, 77, seed=1)) == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The limit on memory maps is Linux's.")
def test_programs_are_dropped_before_the_memory_maps_run_out(monkeypatch):
    jax.clear_caches()
    before = programs._share_of_maps()
    bj.fit(KEY, draw(THREE, 50), 2)
    one_fit = programs._share_of_maps() - before
    assert one_fit > 0
    monkeypatch.setattr(programs, "_CROWDED", before + one_fit / 2)
    programs.make_room.cache_clear()
    for n_rows in (100, 150):
        assert np.isfinite(bj.fit(KEY, draw(THREE, n_rows), 2).log_likelihood)
    assert programs._share_of_maps() < before + 2 * one_fit
