"""The rules of docs/contributing.md, and the promise that eager calls are compiled whole, once."""

import ast
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import betajax as bj
from betajax import families
from betajax.runtime import store
from tests.helpers import KEY, THREE, draw

PACKAGE = Path(bj.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")
}
BOTTOM_UP = [
    *(["runtime"], ["special"], ["data"], ["cells"], ["families"], ["mixture"], ["em"]),
    *(["fitting"], ["inference"], ["estimators", "plot", "segmentation", "conjugate"], ["io"]),
    ["__init__.py"],
]


def test_imports_point_down_and_no_module_is_loose():
    ranks = {name: rank for rank, layer in enumerate(BOTTOM_UP) for name in layer}
    for path, source in SOURCES.items():
        own = path.split("/")[0]
        assert own in ranks, f"{path} is in no layer"
        for name in re.findall(r"^ *from betajax(?:\.| import )(\w+)", source, re.MULTILINE):
            assert name == own or ranks[name] < ranks[own], f"{path} imports {name}"


def test_only_the_families_test_a_family():
    """Elsewhere no condition may name a family's class, or read one of its flags."""
    kinds = {*families.__all__, "GroupedFamily", "ContinuousFamily", "CountFamily"}
    for path, source in SOURCES.items():
        if path.startswith("families/"):
            continue
        nodes = list(ast.walk(ast.parse(source)))
        called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        conditions = [node.test for node in nodes if isinstance(node, ast.If | ast.IfExp)]
        conditions += [node for node in nodes if isinstance(node, ast.BoolOp | ast.Compare)]
        for node in (part for condition in conditions for part in ast.walk(condition)):
            assert getattr(node, "id", None) not in kinds, f"{path}:{node.lineno}"
            if (
                isinstance(node, ast.Attribute)
                and node.attr != "encoder"
                and id(node) not in called
            ):
                owner = ast.unparse(node.value)
                assert not owner.endswith(("family", "encoder")), f"{path}:{node.lineno}"


def test_only_input_checks_and_the_driver_ask_whether_values_are_traced():
    allowed = r"(runtime|data)/.*|.*/(inputs|arguments)\.py|special/precision\.py|fitting/solve\.py"
    for path, source in SOURCES.items():
        assert re.fullmatch(allowed, path) or not re.search("is_traced|Tracer", source), path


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
def test_an_eager_call_is_compiled_whole_and_once(call, caplog, monkeypatch):
    def compilations(mixture, x):
        caplog.clear()
        with jax.log_compiles():
            call(mixture, x)
        return sum(message.startswith("Compiling") for message in caplog.messages)

    monkeypatch.setenv(store.VARIABLE, "off")
    jax.clear_caches()
    assert 1 <= compilations(THREE, draw(THREE, 77)) <= 2
    assert compilations(THREE.replace(weights=np.ones(3)), draw(THREE, 77, seed=1)) == 0
