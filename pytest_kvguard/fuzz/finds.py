"""A find: one engine and one schedule, saved so that they can be replayed."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.schedule import Interruption, Request, Workload
from pytest_kvguard.domain.settings import Strict
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.support import files, installation


class Scenario(Strict):
    """`case` holds the keys of a [[matrix]] table."""

    schema_version: Literal[1] = Field(alias="schema")
    vllm: str
    case: dict[str, Any]
    requests: list[Request] = Field(min_length=1)
    reset_before: list[int] = []
    sleep_before: dict[int, int] = {}
    reload_before: dict[int, int] = {}
    interruptions: dict[int, tuple[Interruption, int]] = {}
    pool_blocks: int | None = None
    events: list[str] = []

    def workload(self, name: str) -> Workload:
        return Workload(
            name,
            self.requests,
            self.events or (),
            self.reset_before,
            self.pool_blocks,
            self.sleep_before,
            self.reload_before,
            self.interruptions,
        )

    def write(self, path: Path) -> None:
        files.write_atomically(path, self.model_dump_json(by_alias=True, exclude_defaults=True) + "\n")


class Find(Scenario):
    finding: str


def fields(settings: dict[str, Any], workload: Workload) -> dict[str, Any]:
    """Those of a `Scenario`."""
    return {
        "schema": 1,
        "vllm": installation.version("vllm"),
        "case": settings,
        "requests": list(workload.requests),
        "reset_before": list(workload.reset_before),
        "sleep_before": dict(workload.sleep_before),
        "reload_before": dict(workload.reload_before),
        "interruptions": dict(workload.interruptions),
        "pool_blocks": workload.pool_blocks,
        "events": list(workload.events),
    }


def of(spec: EngineSpec, workload: Workload, finding: Finding) -> Find:
    settings = {**spec.axes, "engine": spec.engine, "env": spec.env}
    if spec.prefiller is not None:
        settings["prefiller"] = spec.prefiller
    return Find(finding=str(finding), **fields(settings, workload))


def save(folder: Path, spec: EngineSpec, workload: Workload, finding: Finding) -> Path:
    path = folder / f"{'-'.join([spec.id, finding.rule, *finding.facts])}.json"
    of(spec, workload, finding).write(path)
    return path


def load(path: Path) -> Find:
    return files.parse(Find, files.read_text(path), path)
