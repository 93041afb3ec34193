"""Writes a reproducer's script and its report."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from safetensors import safe_open

from pytest_kvguard import virtual_gpu
from pytest_kvguard.checks.logprobs import deviations
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.schedule import Adapter, Request, Workload
from pytest_kvguard.engine import launch, servers
from pytest_kvguard.models.twins import shrink
from pytest_kvguard.report import record
from pytest_kvguard.report.pages import code_block, markdown_text
from pytest_kvguard.report.text import printable
from pytest_kvguard.session import rerun
from pytest_kvguard.tools.reproduce import sizes
from pytest_kvguard.tools.reproduce.failure import STALLED, WRONG, Failure

_DRAINING_STEPS = 1000
_SPREAD = 1.6  # of a layer's outputs. With transformers' own, attention is flat and hides a wrong key
_OF_HITS = re.compile(r"no-hit-.*|cached-prefix-hits")
_WITH_A_STORE = {"kv_transfer_config", "kv_offloading_size"}


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def script(failure: Failure, carries_model: bool) -> str:
    finding, requests, arguments = failure.finding, failure.workload.requests, failure.arguments
    folder = Path(arguments.pop("model"))
    if "drafter" in failure.folders:
        drafter = _Code('str(Path(__file__).with_name("drafter"))')
        arguments["speculative_config"] = {**arguments["speculative_config"], "model": drafter}
    victim = next((each for each in requests if each.name == finding.request), None)
    hit = re.search(r" got (\d+) tokens", finding.message)
    variables = _from_the_shell(failure) | dict(failure.spec.variables)
    if finding.check == "geometry":  # a core in another process takes no function to run
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return _render(
        "script.py",
        finding=finding,
        variables=variables,
        model=None if failure.model.is_generated else failure.spec.model,
        config=_config(folder) if failure.model.is_generated and not carries_model else None,
        arguments=_keywords(arguments),
        adapted=_adapted_layer(folder) if any(each.adapter for each in requests) else None,
        aborts={each.name: each.abort_after for each in requests if each.abort_after is not None},
        detects_repeats=any((each.stop_after or 0) > 1 for each in requests),
        calls=list(_calls(failure.workload)) if failure.is_of_serving else [],
        tolerance=_tolerance(failure) if failure.is_of_output else None,
        compared=_compared(failure.workload),
        reset="reset_connector=True" if arguments.keys() & _WITH_A_STORE else "",
        victim=victim if _OF_HITS.fullmatch(finding.rule) else None,
        hit=int(hit[1]) if hit else 1,
        sizes=sizes.in_worker(finding),
        wrong=WRONG,
        stalled=STALLED,
        draining_steps=max(_DRAINING_STEPS, 2 * failure.workload.tokens),
    )


def report(
    failure: Failure, script: str | None, carries_model: bool, shown: str | None, obstacle: str | None
) -> str:
    return _render(
        "report.md",
        failure=failure,
        script=script,
        carries_model=carries_model,
        shown=shown,
        obstacle=obstacle,
        environment=record.environment(),
    )


def _from_the_shell(failure: Failure) -> dict[str, str]:
    """Less those that kvguard set otherwise for its engines."""
    ours = {*launch.PRIVATE, servers.SYNC_CHECK, *(virtual_gpu.ENVIRONMENT if failure.device.virtual else ())}
    return {name: value for name, value in rerun.of_vllm().items() if name not in ours}


def _render(name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pytest_kvguard.tools.reproduce"),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"repr": repr, "text": markdown_text, "code_block": code_block}
    return printable(environment.get_template(f"{name}.jinja").render(**values))


def _tolerance(failure: Failure) -> float:
    """Two runs of a tiny model are each within its measured tolerance of the reference."""
    dtype, model = failure.resolved.get("dtype", "bfloat16"), failure.model
    if model.is_generated and not model.is_twin and failure.resolved.get("kv_cache_dtype") == "auto":
        return 2 * deviations.tolerance(dtype, cold_prefill=False)
    return deviations.tolerance(dtype, cold_prefill=True)


def _config(folder: Path) -> str:
    config = json.loads((folder / "config.json").read_bytes())
    spread = _SPREAD / math.sqrt(shrink.text_part(config).get("hidden_size", 256))
    return _keywords({**config, "initializer_range": round(spread, 3)})


def _keywords(values: dict[str, Any]) -> str:
    if all(name.isidentifier() for name in values):
        return ", ".join(f"{name}={value!r}" for name, value in values.items())
    return f"**{values!r}"


def _adapted_layer(folder: Path) -> dict[str, Any]:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "numpy") as file:
            for ending in (".v_proj.weight", ".o_proj.weight"):
                if name := next((name for name in file.keys() if name.endswith(ending)), None):  # noqa: SIM118
                    rows, columns = file.get_slice(name).get_shape()
                    return {"name": name.removesuffix(".weight"), "rows": rows, "columns": columns}
    raise SetupError("A script cannot make an adapter for this model, which has no v_proj or o_proj.")


def _calls(workload: Workload) -> Iterator[str]:
    """The lines that serve it, step by step."""
    loaded: dict[str, Adapter] = {}
    numbers = itertools.count(1)
    for wave in workload.waves:
        if level := workload.sleep_before.get(wave):
            reload = '; llm.collective_rpc("reload_weights")' if level == 2 else ""
            yield f"llm.sleep(level={level}); llm.wake_up(){reload}"
        if wave in workload.reset_before:
            yield "reset()"
        step = 0
        for request in sorted(
            (each for each in workload.requests if each.wave == wave), key=lambda each: each.step
        ):
            if request.step > step:
                yield f"step({request.step - step})"
                step = request.step
            if (adapter := request.adapter) and loaded.get(adapter.name) != adapter:
                loaded[adapter.name] = adapter
                yield f"load({adapter.name!r}, {next(numbers)}, seed={adapter.seed}, rank={adapter.rank})"
            yield _add(request)
        yield "step()"


def _add(request: Request) -> str:
    prompt = repr(list(request.prompt))
    if request.follows:
        earlier = f"outputs[{request.follows.partition('[')[0]!r}]"
        prompt = f"[*{earlier}.prompt_token_ids, *{earlier}.outputs[0].token_ids] + {prompt}"
    optional = {
        "priority": request.priority,
        "salt": request.salt,
        "adapter": request.adapter and request.adapter.name,
        "allowed_token_ids": list(request.allowed_token_ids or ()),
        "n": request.n > 1 and request.n,
        "prompt_logprobs": request.prompt_logprobs and 1,
        "stop_token_ids": request.stop_after == 1 and list(request.allowed_token_ids or ()),
    }
    if (request.stop_after or 0) > 1:
        bounds = f"max_pattern_size={request.longest_pattern}, min_count={request.stop_after}"
        optional["repetition_detection"] = _Code(f"RepetitionDetectionParams({bounds})")
    given = {"max_tokens": request.max_tokens} | {name: value for name, value in optional.items() if value}
    return f"add({request.name!r}, {prompt}, {_keywords(given)})"


def _compared(workload: Workload) -> dict[str, str | None]:
    """The requests that can be run again as they were, each with its adapter's name."""
    requests = sorted(workload.requests, key=lambda each: (each.wave, each.step))
    latest = {each.adapter.name: each.adapter for each in requests if each.adapter}
    return {
        each.name: each.adapter.name if each.adapter else None
        for each in requests
        if each.abort_after is None and (not each.adapter or latest[each.adapter.name] == each.adapter)
    }
