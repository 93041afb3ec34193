"""The table of axes, and the engine that a value for each describes."""

import hashlib
import importlib
import json
from typing import Any

from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.engine import Built
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.result import Result, Skip
from pytest_kvguard.domain.spec import EngineSpec, merge
from pytest_kvguard.matrix.axes import engine_table
from pytest_kvguard.matrix.axes.axis import Axis

# In the order of their parts in a case's id. A new axis goes last, so that no id changes.
_MODULES = (
    "gpu",
    "model",
    "backend",
    "block_size",
    "length",
    "runner",
    "tensor_parallel",
    "speculation",
    "core",
    "kv_cache_dtype",
    "eager",
    "scale",
)
_IN_ID: list[Axis] = [importlib.import_module(f"{__name__}.{module}").AXIS for module in _MODULES]
# A matrix varies its model slowest, and `pairwise` picks its cases in that order.
AXES = {axis.name: axis for axis in sorted(_IN_ID, key=lambda axis: axis.name != "model")}
DEFAULTS = {name: axis.default for name, axis in AXES.items()}
VERIFIERS = {name: axis.verify for name, axis in AXES.items()} | {engine_table.NAME: engine_table.verify}


def parse_values(axis: str, given: Any) -> list[Any]:
    """One value or a list of them, without repeats."""
    values = list(given) if isinstance(given, list | tuple | range) else [given]
    if not values:
        raise ValueError("give at least one value")
    return list(dict.fromkeys(AXES[axis].parse(value) for value in values))


def spec(
    given: dict[str, Any],
    engine: dict[str, Any],
    env: dict[str, str],
    prefiller: dict[str, Any] | None = None,
) -> EngineSpec:
    if unknown := given.keys() - AXES.keys():
        raise TypeError(f"There is no axis {', '.join(sorted(unknown))}.")
    values = {**DEFAULTS, **given}
    labels = []
    arguments: dict[str, Any] = {}
    variables: dict[str, str] = {}
    for axis in _IN_ID:
        value = values[axis.name]
        arguments |= axis.arguments(value)
        variables |= axis.variables(value)
        if axis.is_always_in_id or value != axis.default:
            labels.append(axis.label(value))
    if prefiller is not None:
        own = [axis.label(prefiller[axis.name]) for axis in _IN_ID if axis.name in prefiller]
        labels += ["from", *(own or ["peer"])]
    if engine or env:
        extras = json.dumps([engine, env], sort_keys=True)
        labels.append(hashlib.sha256(extras.encode()).hexdigest()[:6])
    return EngineSpec(
        id="-".join(labels),
        axes=values,
        engine=engine,
        env=env,
        arguments=merge(arguments | _for_connector(engine), engine),
        variables={**variables, **env},
        prefiller=prefiller,
    )


def _for_connector(engine: dict[str, Any]) -> dict[str, Any]:
    """vLLM's example stores a whole prompt after its first chunk, and kvguard's small steps would cut it."""
    config = engine.get("kv_transfer_config")
    is_example = isinstance(config, dict) and config.get("kv_connector") == "ExampleConnector"
    return {"enable_chunked_prefill": False} if is_example and "max_num_batched_tokens" not in engine else {}


def verify(asked: EngineSpec, built: Built, result: Result) -> None:
    """Whether the engine is the one that its id describes."""
    mistakes = []
    for name, verify_one in VERIFIERS.items():
        subject = subjects.axis(name)
        try:
            answer = verify_one(asked, built)
        except SetupError as mistake:  # the other axes still have their say
            mistakes.append(mistake)
            answer = Skip("gap", str(mistake))
        if isinstance(answer, Skip):
            result.skip(subject, answer)
            continue
        result.saw(subject)
        result.compared.add((rule(name), name))
        if answer:
            result.findings.append(Finding(check="geometry", rule=rule(name), message=answer))
    if mistakes:
        raise mistakes[0]


def rule(axis: str) -> str:
    return f"{axis.replace('_', '-')}-as-asked"
