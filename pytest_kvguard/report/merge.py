"""Merging shards' reports."""

import collections
import contextlib
from pathlib import Path

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.report import folder, record
from pytest_kvguard.report.record import NO_ENGINE_RAN, Report

_FAILED_MERGE = "A merge into this folder failed, so this is only one of its inputs: "


def merge_into(output: Path, paths: list[Path]) -> Report:
    """If it fails, no green report is left in `output`."""
    is_input = any(record.file_of(path).resolve() == (output / "report.json").resolve() for path in paths)
    if not is_input:
        folder.clear(output)
    try:
        merged = merge([record.load(path) for path in paths])
    except SetupError as error:
        if is_input:
            _turn_red(output, f"{_FAILED_MERGE}{error}")
        raise
    folder.write(output, merged)
    return merged


def merge(shards: list[Report]) -> Report:
    """A missing shard is one of the merged report's problems, so that the rest can still be read."""
    if not shards:
        raise SetupError("Name at least one report to merge.")
    _require_one_run(shards)
    first = shards[0]
    given, count = collections.Counter(_place(shard)[0] for shard in shards), _place(first)[1]
    for part, times in given.items():
        if times > 1:
            raise SetupError(f"Shard {part}/{count} is given twice. Name each report once.")
    problems = [f"Shard {part}/{count} is missing." for part in range(1, count + 1) if part not in given]
    problems += dict.fromkeys(problem for shard in shards for problem in _own_problems(shard))
    if NO_ENGINE_RAN in problems and not all(NO_ENGINE_RAN in shard.problems for shard in shards):
        problems.remove(NO_ENGINE_RAN)
    return first.model_copy(
        update={
            "shard": None,
            "planned": sorted(case_id for shard in shards for case_id in shard.planned),
            "deselected": sum(shard.deselected for shard in shards),
            "cases": sorted((case for shard in shards for case in shard.cases), key=lambda case: case.id),
            "warnings": list(dict.fromkeys(warning for shard in shards for warning in shard.warnings)),
            "problems": problems,
        }
    )


def _place(shard: Report) -> tuple[int, int]:
    return shard.shard or (1, 1)


def _own_problems(shard: Report) -> list[str]:
    return [problem for problem in shard.problems if not problem.startswith(_FAILED_MERGE)]


def _require_one_run(shards: list[Report]) -> None:
    # None is a value that an older report did not record.
    values: dict[str, list[object]] = {
        "vLLM": [str(shard.environment.get("vllm")) for shard in shards],
        "vLLM's commit": [_commit(shard) for shard in shards],
        "number of shards": [_place(shard)[1] for shard in shards],
        "fault": [shard.fault or "none" for shard in shards],
        "seed": [shard.seed for shard in shards],
        "chosen workloads": [",".join(shard.workloads) or "all" for shard in shards],
        "waivers": [_waivers(shard) for shard in shards],
        "deployment": [_deployment(shard) for shard in shards],
        "selected cases": [shard.matrix for shard in shards],
        "suite or selected tests": [shard.asks for shard in shards],
    }
    differences = []
    for name, found in values.items():
        distinct = dict.fromkeys(str(value) for value in found if value is not None)
        if len(distinct) > 1:
            differences.append(f"{name} ({' against '.join(distinct)})")
    if differences:
        raise SetupError(
            f"These reports are not shards of one run. They differ in: {'; '.join(differences)}. "
            "Give every shard the same suite and options."
        )


def _commit(shard: Report) -> str | None:
    if "vllm_commit" not in shard.environment:
        return None
    return shard.commit or "none"


def _waivers(shard: Report) -> str | None:
    if shard.waive is None:
        return None
    return ",".join(sorted(shard.waive)) or "none"


def _deployment(shard: Report) -> str:
    """Two lines may give one case, and differ in their gaps."""
    if shard.deployment is None:
        return "none"
    return " ".join([shard.deployment.model, *shard.deployment.gaps])


def _turn_red(output: Path, problem: str) -> None:
    """The input keeps its cases, so that the merge can be tried again."""
    folder.clear_pages(output)
    with contextlib.suppress(SetupError):  # one that cannot be read is not green either
        report = record.load(output)
        report.problems = [*_own_problems(report), problem]
        folder.write(output, report)
