"""Finds a worker's copies of `max_model_len`, and how vLLM uses each."""

from typing import Any

from pytest_kvguard.domain.snapshot import LengthCopy, LengthUse, Missing
from pytest_kvguard.inside.probe import declarations, groups, runners, source
from pytest_kvguard.inside.probe.runners import Adapter
from pytest_kvguard.support.patching import attributes, need

_NAME = "max_model_len"


def read(runner: Any, config: Any, has_cache: bool) -> list[LengthCopy]:
    """Those on the runner, on anything that it owns, and on its metadata builders."""
    copies = [
        _copy("runner", need(runner, _NAME), "read"),
        _copy("runner.model_config", need(runner, f"model_config.{_NAME}"), "read"),
    ]
    drafter = runners.drafter(runner, config)
    for name, holder in attributes(runner).items():
        if name.endswith("_config") or type(holder).__module__.startswith("vllm.config"):
            continue  # such as the drafter's, whose own limit no fit concerns
        if (length := _length_in(holder)) is not None:
            copies.append(_copy(f"runner.{name}", length, _use(name, holder, drafter)))
    if has_cache:
        for where, _, _, builder in groups.builders(runner):
            declared = declarations.Declarations(builder)
            if (length := _length_in(builder)) is not None and _NAME not in declared.meanings:
                copies.append(_copy(where, length, "unread"))
            for path, length in declared.numbers(declarations.LENGTH).items():
                copies.append(
                    LengthCopy(label="copy", where=f"{where}.builder.{path}", value=length, use="read")
                )
    return copies


def missing(copies: list[LengthCopy], adapter: Adapter) -> list[Missing]:
    """The copies that are known to be read must be found, or a stale one would pass for harmless."""
    if adapter.has_model_state and not any(copy.use == "graphs" for copy in copies):
        reason = f"the probe did not find runner.model_state.{_NAME}, nor another that sizes captured graphs"
        return [Missing(reason=reason)]
    return []


def _length_in(holder: Any) -> int | None:
    length = getattr(holder, _NAME, None)
    return length if type(length) is int else None


def _use(name: str, holder: Any, drafter: Any) -> LengthUse:
    if holder is drafter:
        return "own-limit"
    if name == "model_state" or source.is_read_for_capture(type(holder), _NAME):
        return "graphs"
    return "unread"


def _copy(holder: str, length: int, use: LengthUse) -> LengthCopy:
    return LengthCopy(label="copy", where=f"{holder}.{_NAME}", value=length, use=use)
