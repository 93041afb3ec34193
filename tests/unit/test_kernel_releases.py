"""Which release's rules and trials an installation gets."""

import pytest

from pytest_kvguard.conformance.catalogue import TRIALS
from pytest_kvguard.support import installation
from pytest_kvguard.virtual_gpu.kernels import releases, target

UNTAGGED = "0.1.dev1+gabc"


@pytest.mark.parametrize(
    ("vllm", "flashinfer", "torch", "of_vllm", "of_flashinfer"),
    [
        ("0.24.0", "0.6.12", "2.11.0", "older", "older"),
        ("0.24.1.dev3+gabc", "0.7.6", "2.14.0", "older", "newer"),
        ("0.29.0", "0.6.18", "2.14.0", "between", "between"),
        ("0.35.0.dev5", "0.7.6.post1", "2.14.0", "newer", "newer"),
        ("0.35.0rc1.dev7+gabc", "0.6.18", "2.11.0", "newer", "between"),
        ("1.0", "0.8.0", "2.15.0", "newer", "newer"),
        (UNTAGGED, "0.7.6.post1", "2.14.0", "newer", "newer"),
        (UNTAGGED, "0.6.18", "2.14.0", "between", "between"),
        (UNTAGGED, "0.6.12", "2.11.0", "older", "older"),
        ("0.9.1.dev9000+gabc", "0.7.6", "2.14.0", "newer", "newer"),  # the fork's last tag is stale
        ("0.23.0", "0.6.8", "2.11.0", "older", "older"),
        ("my-fork", "0.7.6", "2.14.0", "newer", "newer"),
        ("0.24.0", "0.0.0+unknown", "2.14.0", "older", "older"),
        (UNTAGGED, "unknown", "2.14.0+cu130", "newer", "newer"),
        (UNTAGGED, "unknown", "2.11.0", "between", "between"),
        ("unknown", "unknown", "unknown", "newer", "newer"),
    ],
)
def test_rules_and_trials_follow_the_version_that_says_most(
    monkeypatch, vllm, flashinfer, torch, of_vllm, of_flashinfer
):
    versions = {releases.VLLM: vllm, releases.FLASHINFER: flashinfer, "torch": torch}
    monkeypatch.setattr(installation, "version", versions.get)
    monkeypatch.setattr(releases, "era", releases.era.__wrapped__)
    for library, era in ((releases.VLLM, of_vllm), (releases.FLASHINFER, of_flashinfer)):
        assert (target.is_older(library), target.is_newer(library)) == (era == "older", era == "newer")
    assert any(trial.why_not_run() for trial in TRIALS) == (of_vllm != "newer")


@pytest.mark.parametrize(
    ("vllm", "flashinfer", "is_at_most"),
    [
        ("0.35.2", "0.7.6", True),
        ("0.36.0", "0.7.6", False),
        (UNTAGGED, "0.7.6", False),
        (UNTAGGED, "0.6.18", True),
        ("my-fork", "0.6.12", True),
    ],
)
def test_a_version_that_says_nothing_is_not_taken_for_an_early_one(monkeypatch, vllm, flashinfer, is_at_most):
    monkeypatch.setattr(installation, "version", {releases.VLLM: vllm, releases.FLASHINFER: flashinfer}.get)
    monkeypatch.setattr(releases, "era", releases.era.__wrapped__)
    assert releases.is_at_most(releases.VLLM, (0, 35)) == is_at_most
