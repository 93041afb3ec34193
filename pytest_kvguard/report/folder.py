"""The report folder."""

import contextlib
from pathlib import Path

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.report.record import Report
from pytest_kvguard.support import files

_PAGES = ("md", "html", "xml")
_CASE_FILES = ("engine.log", "snapshots.json")


def clear(folder: Path) -> None:
    """An earlier run's report must not be taken for this one's. Other files, such as finds, are left."""
    _remove(folder / "report.json")
    clear_pages(folder)
    cases = folder / "cases"
    for depth in ("*/*", "*"):  # a case's second engine has a folder inside the case's
        for held in {path.parent for name in _CASE_FILES for path in cases.glob(f"{depth}/{name}")}:
            if not held.is_symlink() and (held.parent == cases or not held.parent.is_symlink()):
                for name in _CASE_FILES:
                    _remove(held / name)
                _remove_if_empty(held)
    _remove_if_empty(cases)


def clear_pages(folder: Path) -> None:
    for suffix in _PAGES:
        _remove(folder / f"report.{suffix}")


def require_writable(folder: Path) -> None:
    files.write_atomically(folder / "report.json", "")
    _remove(folder / "report.json")


def write(folder: Path, report: Report, only_json: bool = False) -> None:
    """The JSON comes last, so that a write that fails, and turns the run red, leaves nothing green."""
    try:
        if not only_json:
            _write_pages(folder, report)
        files.write_atomically(folder / "report.json", report.model_dump_json(indent=1) + "\n")
    except SetupError:
        with contextlib.suppress(SetupError):
            clear_pages(folder)
        raise


def _write_pages(folder: Path, report: Report) -> None:
    from pytest_kvguard.report import pages

    for suffix in _PAGES:
        files.write_atomically(folder / f"report.{suffix}", pages.render(suffix, report))


def _remove(path: Path) -> None:
    try:
        path.unlink()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise SetupError(
            f"Cannot write {path}: {error.strerror}. Choose a folder you can write to."
        ) from None


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
