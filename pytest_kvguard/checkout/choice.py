"""Makes pytest and its engines import one vLLM, and refuses to go on if that may not be the one meant."""

import contextlib
import filecmp
import importlib.metadata
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from pytest_kvguard.checkout import overlay
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.support import installation

INSTALLED = "installed"  # in place of a checkout
_FIND = "import importlib.util as u; s = u.find_spec('vllm'); print(s and s.origin or '')"


class _Finder:
    """Comes before sys.path, to whose front pytest may yet add the checkout itself."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(self, name: str, *_where: Any) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(self._folder)]) if name == "vllm" else None


@contextlib.contextmanager
def using(chosen: str | None) -> Iterator[None]:
    """`chosen` is a checkout, `INSTALLED`, or None to leave all as it is."""
    if chosen is None:
        yield
        return
    installed = installed_package()
    package = installed if chosen == INSTALLED else _package_in(Path(chosen).expanduser())
    folder = installed.parent if package.samefile(installed) else overlay.make(package, installed)
    finder, paths = _Finder(folder), os.environ.get("PYTHONPATH")
    sys.meta_path.insert(0, finder)
    if folder != installed.parent:
        os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *users_python_path()])
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        os.environ.pop("PYTHONPATH", None)
        if paths is not None:
            os.environ["PYTHONPATH"] = paths


def users_python_path() -> list[str]:
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [path for path in paths if path and Path(path).parent != overlay.all_folder()]


def installed_package() -> Path:
    package = _found_by_engines({"PYTHONPATH": os.pathsep.join(users_python_path())})
    if package is None:
        raise SetupError(
            "vLLM is not installed here, and a checkout takes its compiled files from there. "
            "Install the release that is nearest to it: uv pip install vllm==VERSION"
        )
    return _built_one_hidden_by(package) or package


def _built_one_hidden_by(package: Path) -> Path | None:
    """A checkout that was never built may lie on PYTHONPATH, in front of the wheel."""
    if any(package.glob("*.so")):
        return None
    wheels = (Path(str(each.locate_file("vllm"))) for each in importlib.metadata.distributions(name="vllm"))
    return next((each for each in wheels if any(each.glob("*.so"))), None)


def require_one_vllm(chosen: str | None, places: Sequence[Path]) -> None:
    """If one of `places` is inside a checkout, the user means that one, unless they have said otherwise."""
    ours, theirs = installation.vllm_source(), _found_by_engines({})
    theirs = theirs and installation.source_of(theirs)
    if ours != theirs:
        raise SetupError(
            f"pytest would import the vLLM in {ours}, but its engines would import {theirs or 'none'}. "
            + _remedy(ours)
        )
    if not chosen and _built_one_hidden_by(installation.vllm_folder()):
        raise SetupError(
            f"The vLLM in {ours} is first on the path, and has no compiled files. {_remedy(ours)}"
        )
    if chosen:
        return
    for package in filter(None, map(package_around, places)):
        if difference := _difference(package, ours):
            raise SetupError(
                f"This is a checkout of vLLM, but the engines would import the one in {ours}, {difference}. "
                + _remedy(package)
            )


def package_around(place: Path) -> Path | None:
    """That of the checkout which holds this place."""
    packages = (folder / "vllm" for folder in (place, *place.parents))
    return next((package for package in packages if os.path.isfile(package / "__init__.py")), None)  # noqa: PTH113


def _remedy(package: Path) -> str:
    return (
        f"To check the checkout's Python, pass --kvguard-vllm {package.parent}. "
        f"To check the installed vLLM, pass --kvguard-vllm {INSTALLED}."
    )


def _package_in(folder: Path) -> Path:
    for package in (folder / "vllm", folder):
        if (package / "__init__.py").is_file() and (package / "v1").is_dir():
            return package.resolve()
    raise SetupError(f"{folder} is not a checkout of vLLM: it has no vllm/__init__.py beside a vllm/v1.")


def _found_by_engines(variables: dict[str, str]) -> Path | None:
    """They leave the working directory out of their path, and know nothing of what pytest adds to its own."""
    found = subprocess.run(
        [sys.executable, "-P", "-c", _FIND], env=os.environ | variables, capture_output=True
    )
    origin = os.fsdecode(found.stdout).rstrip("\n").rpartition("\n")[2]
    return Path(origin).parent if origin else None


def _difference(package: Path, installed: Path) -> str | None:
    if installation.source_of(package) == installed:
        return None
    if not _was_built_here():  # equal Python files are not enough: a fork may change only its kernels
        return "which was not built from it"
    names = sorted(str(path.relative_to(package)) for path in package.rglob("*.py"))
    _, changed, missing = filecmp.cmpfiles(package, installed, names, shallow=False)
    return f"whose {(changed + missing)[0]} is different or missing" if changed or missing else None


def _was_built_here() -> bool:
    """Installers record a file or a folder that they installed from. A release's own wheel may be one."""
    for each in importlib.metadata.distributions(name="vllm"):
        origin = json.loads(each.read_text("direct_url.json") or "{}")
        is_own_build = "dir_info" in origin or not re.fullmatch(r"[\d.]+(\+cu\d+)?", each.version)
        if origin.get("url", "").startswith("file:") and is_own_build:
            return True
    return False
