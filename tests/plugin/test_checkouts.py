"""Which vLLM a run checks, and what its report says of that."""

import contextlib
import importlib
import json
import shutil
import sys

import checkouts
import pytest
from checkouts import Checkout

from pytest_kvguard.checkout import choice
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.support import installation
from pytest_kvguard.tools import cli

CASE = ("--kvguard-backend=FLASH_ATTN", "-k", "geometry")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("KVGUARD_VLLM", "installed")  # which only the scripts in ci/ go by
    monkeypatch.setenv("KVGUARD_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def vllm_not_yet_imported(monkeypatch):
    """As in a user's pytest. An earlier test of this process may have imported it."""
    monkeypatch.delitem(sys.modules, "vllm", raising=False)


@pytest.fixture
def fork(pytester):
    return checkouts.outline(pytester.path / "my fork")


@pytest.mark.parametrize("place", [".", "vllm/v1"])
def test_inside_a_checkout_the_installed_vllm_is_checked_only_if_asked_for(
    faked, fork, monkeypatch, capsys, place
):
    fork.write("tests/conftest.py", "import something_that_only_vllms_tests_need")
    monkeypatch.chdir(fork.root / place)
    refused = faked(*CASE)
    assert refused.status == pytest.ExitCode.USAGE_ERROR
    assert f"--kvguard-vllm {fork.root}" in refused.text
    assert not (refused.folder / "report.json").exists()
    capsys.readouterr()
    assert cli.main(["faults", "stale-length"]) == 2
    assert f"--kvguard-vllm {fork.root}" in capsys.readouterr().err

    ran = faked(*CASE, "--kvguard-vllm=installed")
    assert (ran.status, ran.report["environment"]["vllm_path"]) == (0, str(installation.vllm_source()))


def test_pytest_and_its_engines_must_import_one_vllm(faked, fork, monkeypatch):
    monkeypatch.syspath_prepend(fork.root)  # as `python -m pytest` and a root conftest do
    ran = faked(*CASE)
    assert ran.status == pytest.ExitCode.USAGE_ERROR
    assert f"pytest would import the vLLM in {fork.root}/vllm, but its engines" in ran.text


def test_a_checkout_on_pythonpath_needs_the_option_to_get_compiled_files(faked, fork, monkeypatch):
    monkeypatch.syspath_prepend(fork.root)
    monkeypatch.setenv("PYTHONPATH", str(fork.root))
    assert "has no compiled files. To check the checkout's Python" in faked(*CASE).text
    with choice.using(str(fork.root)):
        assert list(installation.vllm_folder().glob("*.so"))
        choice.require_one_vllm(str(fork.root), [fork.root])


def test_a_report_names_the_checkout_and_a_comparison_its_commits(faked, fork, capsys):
    first, untouched = fork.git("rev-parse", "HEAD"), fork.state()
    before = faked(*CASE, f"--kvguard-vllm={fork.root}", report="before")
    environment = before.report["environment"]
    assert (environment["vllm_path"], environment["vllm_commit"]) == (f"{fork.root}/vllm", first)
    assert (before.status, before.report["warnings"], fork.state()) == (0, [], untouched)
    assert f"--kvguard-vllm '{fork.root}'" in before.report["cases"][0]["rerun"]

    second = fork.commit("Go on")
    fork.write("vllm/new.py", "")
    after = faked(*CASE, f"--kvguard-vllm={fork.root}/vllm", report="after")
    capsys.readouterr()
    assert cli.main(["compare", str(before.folder), str(after.folder)]) == 0
    labels = capsys.readouterr().out.splitlines()
    assert f"at {first[:9]} on" in labels[0]
    assert f"at {second[:9]} with uncommitted changes" in labels[1]


def test_cpp_that_the_wheel_was_not_built_from_is_a_warning(faked, fork):
    fork.write("csrc/cache.cu", "// as released")
    fork.commit("Add a kernel")
    fork.git("tag", f"v{installation.vllm_release()}")
    fork.write("vllm/new.py", "")
    fork.commit("Change only Python")
    assert faked(*CASE, f"--kvguard-vllm={fork.root}").report["warnings"] == []

    fork.write("csrc/cache.cu", "// changed")
    ran = faked(*CASE, f"--kvguard-vllm={fork.root}")
    (warning,) = ran.report["warnings"]
    assert "was not checked: csrc/cache.cu" in warning
    assert warning in ran.text
    assert "was not checked" in (ran.folder / "report.html").read_text()


@pytest.mark.parametrize("value", ["absent", ".", ""])
def test_what_is_no_checkout_is_refused(faked, value):
    ran = faked(*CASE, f"--kvguard-vllm={value}")
    assert ran.status == pytest.ExitCode.USAGE_ERROR
    assert ("is not a checkout of vLLM" if value else "is empty") in ran.text


@pytest.mark.parametrize("changed", [None, "__init__.py", "added.py"])
def test_a_wheel_stands_for_the_checkout_only_if_it_was_built_from_it(fork, tmp_path, monkeypatch, changed):
    shutil.copytree(fork.root / "vllm", tmp_path / "site/vllm")
    (tmp_path / "site/vllm/_C.abi3.so").touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    with pytest.raises(SetupError, match="which was not built from it"):
        choice.require_one_vllm(None, [fork.root])

    record = Checkout(tmp_path / "site/vllm-0.1.dist-info")
    record.write("METADATA", "Name: vllm\nVersion: 0.1\n")
    record.write("direct_url.json", json.dumps({"url": fork.root.as_uri(), "dir_info": {}}))
    importlib.invalidate_caches()
    if changed:
        fork.write(f"vllm/{changed}", "BLOCK_SIZE = 32\n")
    with pytest.raises(SetupError, match=f"{changed} is different") if changed else contextlib.nullcontext():
        choice.require_one_vllm(None, [fork.root])
