"""A find: one engine and one schedule, saved so that they can be replayed."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pytest_kvguard import files, installation
from pytest_kvguard.findings import Finding
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.matrix.settings import Strict
from pytest_kvguard.workloads.schedule import Request, Workload


class Find(Strict):
    schema_version: Literal[1] = Field(alias="schema")
    vllm: str
    finding: str
    case: dict[str, Any]
    requests: list[Request] = Field(min_length=1)


def save(folder: Path, case: Case, workload: Workload, finding: Finding) -> Path:
    settings = {**case.axis_values(), "engine": case.engine, "env": case.env}
    find = Find(
        schema=1,
        vllm=installation.version("vllm"),
        finding=str(finding),
        case=settings,
        requests=list(workload.requests),
    )
    path = folder / f"{case.id}-{finding.rule}.json"
    files.write_atomically(path, find.model_dump_json(by_alias=True, exclude_defaults=True) + "\n")
    return path


def load(path: Path) -> Find:
    return files.parse(Find, files.read_text(path), path)
