"""Which way the virtual GPU cuts its graphs."""

import pytest
from packaging.version import Version

from pytest_kvguard.engine import launch
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.support import installation


@pytest.mark.parametrize(
    ("release", "table", "compiles"),
    [
        ("0.35.0", {}, False),
        ("0.35.0", {"engine": {"compilation_config": {"mode": 3}}}, True),
        ("0.35.0", {"model": "tiny-vision"}, True),
        ("0.35.0", {"model": "tiny-image-spans"}, True),
        ("0.35.0", {"model": "tiny-vision", "engine": {"language_model_only": True}}, False),
        ("0.35.0", {"model": "tiny-vision", "env": {"VLLM_BATCH_INVARIANT": "1"}}, False),
        ("0.26.0", {}, True),
        ("0.26.0", {"eager": True}, False),
        ("0.26.0", {"env": {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}}, False),
    ],
)
def test_dynamo_is_used_if_asked_for_or_if_breakable_graphs_go_wrong(monkeypatch, release, table, compiles):
    monkeypatch.setattr(installation, "vllm_release", lambda: Version(release))
    assert launch.compiles(Case(**table).spec) == compiles


@pytest.mark.parametrize(("model", "are_breakable"), [("tiny-gqa", True), ("tiny-vision", False)])
def test_with_no_compiler_graphs_are_breakable_only_where_that_is_harmless(model, are_breakable):
    spec = Case(model=model, engine={"compilation_config": {"mode": 0}}).spec
    assert (launch.compiles(spec), launch.breaks_graphs(spec)) == (False, are_breakable)
