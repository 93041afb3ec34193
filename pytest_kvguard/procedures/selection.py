"""What `auto` picks, against the pick that was reviewed for this release."""

from typing import Literal

from pydantic import Field

from pytest_kvguard import files, installation
from pytest_kvguard.errors import NotRunError
from pytest_kvguard.examiner import Examiner
from pytest_kvguard.findings import Finding
from pytest_kvguard.matrix.settings import Strict


class Pick(Strict):
    schema_version: Literal[1] = Field(alias="schema")
    backend: str
    block_size: int


def selection(examiner: Examiner) -> list[Finding]:
    record, settings, release = examiner.record, examiner.runtime.settings, installation.version("vllm")
    pick = Pick(schema=1, backend=record.resolved["backend"], block_size=record.resolved["block_size"])
    record.notes.append(f"auto picks {pick.backend} with block size {pick.block_size}")
    name = f"selection/{release}/{examiner.case.id}.json"
    if settings.update_baselines:
        examiner.pending_files[str(settings.baselines / name)] = pick.model_dump_json(by_alias=True) + "\n"
        return []
    command = f"{record.rerun} --kvguard-update-baselines"
    path = next(
        (
            folder / name
            for folder in (settings.baselines, installation.suites_folder())
            if (folder / name).exists()
        ),
        None,
    )
    if path is None:
        raise NotRunError(
            f"vLLM {release} has no reviewed pick. "
            f"It picks {pick.backend} with block size {pick.block_size}; record that with: {command}"
        )
    reviewed = files.parse(Pick, files.read_text(path), path)
    if reviewed == pick:
        return []
    message = (
        f"auto picks {pick.backend} with block size {pick.block_size}.\n"
        f"The reviewed pick is {reviewed.backend} with block size {reviewed.block_size} ({path}).\n"
        f"If the change is meant, record it: {command}"
    )
    return [Finding(check="selection", rule="pick-as-reviewed", message=message)]
