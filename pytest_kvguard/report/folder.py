"""The report folder."""

import shutil
from pathlib import Path

from pytest_kvguard import files
from pytest_kvguard.errors import SetupError
from pytest_kvguard.report.record import Report
from pytest_kvguard.snapshot import State

_FORMATS = ("md", "html", "xml")


def clear(folder: Path) -> None:
    """An earlier run's green report must not be taken for this one's, should this one die."""
    files.write_atomically(folder / "report.json", "")
    for suffix in ("json", *_FORMATS):
        (folder / f"report.{suffix}").unlink(missing_ok=True)


def write(folder: Path, report: Report, only_json: bool = False) -> None:
    files.write_atomically(folder / "report.json", report.model_dump_json(indent=1) + "\n")
    if not only_json:
        from pytest_kvguard.report import pages

        for suffix in _FORMATS:
            files.write_atomically(folder / f"report.{suffix}", pages.render(suffix, report))


def write_case_files(folder: Path, ranks: list[list[State]], log: Path) -> None:
    if not log.exists():
        return
    stages = ",\n".join(stage.model_dump_json() for stages in ranks for stage in stages)
    files.write_atomically(folder / "snapshots.json", f'{{"schema": 1, "stages": [\n{stages}\n]}}\n')
    try:
        shutil.copyfile(log, folder / "engine.log")
    except OSError as error:
        raise SetupError(f"Cannot write {folder / 'engine.log'}: {error.strerror}.") from None
