"""From a parsed `vllm serve` line to the [[matrix]] table that checks it."""

import copy
import re
from collections.abc import Collection
from typing import Any

from pytest_kvguard.domain.deployment import Decision, Deployment, Parsed
from pytest_kvguard.matrix import axes, server_arguments
from pytest_kvguard.matrix.deployment import (
    connectors,
    drafters,
    images,
    model,
    places,
    ranks,
    sizes,
    unrelated,
)
from pytest_kvguard.matrix.deployment import variables as environment
from pytest_kvguard.matrix.deployment.model import Served
from pytest_kvguard.matrix.deployment.sheet import Key, Sheet, flag
from pytest_kvguard.models import families

_AXES: list[tuple[Key, str]] = [(("attention_config", "backend"), "backend"), *server_arguments.AXES.items()]
_FUSES_THE_CACHE = re.compile(r"kv|attn")


class Translation:
    """`unscaled` gives vLLM the line to judge at its real sizes, and then `finish` gives the table, once."""

    def __init__(self, parsed: Parsed, variables: dict[str, str], served: Served) -> None:
        self._served, self._sheet = served, Sheet(parsed.engine)
        self._others = [environment.decide(name, value, served.is_twin) for name, value in variables.items()]
        self.env = {each.name: variables[each.name] for each in self._others if each.fate == "kept"}
        self._others += [
            Decision(name=flag((name,)), fate="ignored", note=unrelated.SERVER) for name in parsed.server
        ]
        connectors.isolate(self._sheet)
        ranks.scale_replicas(self._sheet, served.config, served.is_twin)
        unrelated.ignore(self._sheet, served.is_twin)
        places.take_out(self._sheet)

    def unscaled(self) -> dict[str, Any]:
        """Engine arguments that name no place and no other model, so that judging them fetches nothing."""
        sheet = copy.deepcopy(self._sheet)
        drafters.scale(sheet, self._served.named)
        for name in ("hf_config_path", "tokenizer", "revision", "data_parallel_size"):  # that opens ports
            sheet.engine.pop(name, None)
        return sheet.engine

    def finish(self, needs_own_code: bool, is_virtual: bool, replaced: Collection[str] = ()) -> Deployment:
        """`replaced` are the axes that kvguard's own options set."""
        sheet, served = self._sheet, self._served
        model.set_axis(sheet, served, needs_own_code)
        if served.is_twin:
            sizes.scale_drafters_length(sheet, served.length)
        if "length" in replaced:
            sheet.ignore("max_model_len", _replaced_by("length"))
        sizes.set_length(sheet, served.length, served.is_twin)
        if served.is_twin:
            twin = families.describe(sheet.axes["model"])
            drafters.scale(sheet, served.named)
            connectors.scale(sheet)
            images.scale(sheet, twin)
            ranks.scale(sheet, twin)
            sizes.scale(sheet, twin)
        if served.is_twin or is_virtual:
            _leave_out_fusions(sheet)
        _set_axes(sheet, replaced)
        table = {**sheet.axes, "engine": sheet.engine, "env": self.env, "required": True}
        decisions = sorted([*sheet.decisions(), *self._others], key=lambda decision: decision.name)
        return Deployment(model=served.named, table=table, decisions=decisions)


def _set_axes(sheet: Sheet, replaced: Collection[str]) -> None:
    for key, axis in _AXES:
        if axis in replaced:
            sheet.ignore(key, _replaced_by(axis))
        elif sheet.get(key) is not None:
            sheet.move_to_axis(key, axis, sheet.get(key))
    for owner in axes.AXES.values():  # what is left of theirs was given as None
        for name in owner.owns:
            sheet.ignore(name, "left to vLLM")
    drafters.set_axis(sheet)
    graph_mode = sheet.get(("compilation_config", "cudagraph_mode"))
    if str(sheet.get("optimization_level")) == "0" and graph_mode is None:  # that level captures no graphs
        sheet.axes["eager"] = True


def _leave_out_fusions(sheet: Sheet) -> None:
    """The virtual GPU would take them and do nothing, and a twin goes there when real GPUs are too few."""
    for name, value in sheet.table("compilation_config", "pass_config").items():
        if value is True and _FUSES_THE_CACHE.search(name):
            sheet.gap(
                ("compilation_config", "pass_config", name), "it needs the line as written, on a real GPU"
            )


def _replaced_by(axis: str) -> str:
    return f"replaced by --kvguard-{axis.replace('_', '-')}"
