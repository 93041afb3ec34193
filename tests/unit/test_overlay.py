"""A checkout's Python over an installed vLLM's compiled files."""

import os

import pytest
from packaging.version import Version

from pytest_kvguard.checkout import overlay
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.support import installation


def package(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(folder.name)
    return folder


def origins(folder):
    links = folder / "vllm"
    return {str(path.relative_to(links)): path.read_text() for path in links.rglob("*") if path.is_file()}


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    monkeypatch.setenv("KVGUARD_CACHE", str(tmp_path / "cache"))
    names = ("__init__.py", "deleted.py", "_C.abi3.so", "_version.py", "third_party/kernels/gemm.py")
    return package(tmp_path / "wheel", *names, "third_party/own.py")


def test_only_what_a_build_makes_comes_from_the_wheel(tmp_path, wheel):
    fork = package(tmp_path / "fork", "__init__.py", "v1/added.py", "_C.abi3.so", "__pycache__/stale.pyc")
    assert origins(overlay.make(fork, wheel)) == {
        "__init__.py": "fork",
        "v1/added.py": "fork",
        "_C.abi3.so": "wheel",
        "_version.py": "wheel",
        "third_party/kernels/gemm.py": "wheel",
    }


def test_it_follows_the_checkout_from_run_to_run(tmp_path, wheel):
    fork = package(tmp_path / "fork", "__init__.py", "old.py")
    first = overlay.make(fork, wheel)
    (fork / "old.py").rename(fork / "new.py")
    assert overlay.make(fork, wheel) == first
    assert "new.py" in origins(first)
    assert not os.path.lexists(first / "vllm/old.py")


def test_a_cache_that_cannot_be_written_is_named(tmp_path, wheel):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(SetupError, match="KVGUARD_CACHE"):
        overlay.make(package(tmp_path / "fork", "__init__.py"), wheel)


@pytest.mark.parametrize(
    ("version", "release"),
    [
        ("0.35.0", "0.35.0"),
        ("0.35.0+cu130", "0.35.0"),
        ("0.35.1rc1.dev9+g4cc0dd4cb", "0.35.0"),
        ("0.35.0rc2.dev3", "0.35.0"),
        ("0.35.1", "0.35.1"),
    ],
)
def test_a_dev_version_counts_as_its_nearest_release(monkeypatch, version, release):
    monkeypatch.setattr(installation, "version", lambda _name: version)
    assert installation.vllm_release() == Version(release)
