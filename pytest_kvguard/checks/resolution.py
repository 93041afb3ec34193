"""Whether the engine that was built is the one that the case describes."""

from typing import Any

from pytest_kvguard import snapshot
from pytest_kvguard.findings import Finding
from pytest_kvguard.matrix import axes
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.snapshot import Snapshot


def _backends(state: Snapshot) -> list[str]:
    """Attention backends in use. A sparse model's indexer has one too, which nobody selects."""
    names = [builder.backend for group in state.groups for builder in group.builders if not builder.drafts]
    return list(dict.fromkeys(name for name in names if "INDEXER" not in name))


def resolved(state: Snapshot) -> dict[str, Any]:
    group = next((group for group in state.groups if group.builders), state.groups[0])
    return {
        "backend": "+".join(_backends(state)),
        "block_size": group.block_size,
        "kernel_block_size": min(
            (builder.kernel_block_size for builder in group.builders), default=group.kernel_block_size
        ),
        "max_model_len": state.max_model_len,
        "num_blocks": state.num_blocks,
        "runner": state.runner,
        "graphs": state.graphs,
        "ranks": len(state.ranks),
    }


def not_covered(state: Snapshot) -> list[str]:
    return [
        f"geometry: the tensors of group {group.index} ({group.kind})"
        for group in state.groups
        if not group.caches
    ]


def check(case: Case, state: Snapshot) -> list[Finding]:
    problems = {}
    if case.backend != "auto" and _backends(state) != [case.backend]:
        problems["backend-as-asked"] = (
            f"{case.backend} was asked for, but {' and '.join(_backends(state)) or 'no backend'} ran."
        )
    if case.runner not in ("auto", state.runner):
        problems["runner-as-asked"] = f"The {case.runner} runner was asked for, but {state.runner} ran."
    sizes = [group.block_size for group in state.groups]
    # Models with several kinds of group have their sizes aligned by vLLM.
    if (
        case.block_size
        and all(group.kind == "full" for group in state.groups)
        and case.block_size not in sizes
    ):
        problems["block-size-as-asked"] = (
            f"Block size {case.block_size} was asked for, but the cache has {sizes[0]}."
        )

    lengths = {stage.stage: stage.max_model_len for stage in state.stages}
    first, asked = state.stages[0].max_model_len, case.named_length or axes.REDUCED_LENGTH
    if case.is_fitted and state.max_model_len >= first:
        problems["length-as-asked"] = (
            f"Auto-fit did not shrink max_model_len in the worker: it is still {state.max_model_len}."
        )
    elif case.length_kind == "refit" and state.max_model_len >= lengths[snapshot.WARMED_UP]:
        problems["length-as-asked"] = (
            f"The second fit did not shrink max_model_len in the worker: it is still {state.max_model_len}."
        )
    elif case.length_kind == "reduced" and state.max_model_len != asked:
        problems["length-as-asked"] = (
            f"max_model_len {asked} was asked for, but the worker has {state.max_model_len}."
        )
    return [Finding(check="geometry", rule=rule, message=message) for rule, message in problems.items()]
