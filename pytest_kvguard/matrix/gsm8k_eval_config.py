"""The YAML files of vLLM's tests/evals/gsm8k/configs, read as suites."""

from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue

from pytest_kvguard.domain.ask import DEFAULT_CHECKS
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.settings import Count, Gsm8k, Share, Strict
from pytest_kvguard.matrix import server_arguments, yaml_files
from pytest_kvguard.support import files

# They change a chat's prompt, or which part of the reply is scored.
_CHAT_CHANGERS = ("chat_template", "chat_template_content_format", "reasoning_parser")
_OTHER_GATES = ("min_acceptance_length", "expect_prefix_cache_hits", "startup_rpc_checks")


class Config(Strict):
    """Defaults are those of the harness that reads these files in vLLM's CI."""

    model_name: str
    accuracy_threshold: Share
    tolerance: Share = 0.08
    num_questions: Count = Gsm8k().questions
    num_fewshot: int = 5
    max_tokens: Count = 256
    gen_prefix: str = ""
    use_chat_completions: bool = False
    temperature: float | None = Field(default=0, ge=0)  # None leaves it to the model
    server_args: str | None = None
    env: dict[str, JsonValue] | None = None

    min_acceptance_length: float | None = None
    expect_prefix_cache_hits: bool | None = None
    startup_rpc_checks: list[str] | None = None

    # Passed over: greedy decoding needs no seed, and kvguard has its own pace and deadlines.
    seed: int | None = None
    max_concurrency: Count | None = None
    startup_max_wait_seconds: float | None = None
    request_timeout_seconds: float | None = None
    rocm_request_timeout_seconds: float | None = None


def as_block(path: Path) -> dict[str, Any]:
    config = files.parse(Config, yaml_files.read_mapping(path), path)
    try:
        arguments = server_arguments.parse(config.server_args or "")
    except ValueError as error:
        raise SetupError(f"{path}: server_args: {error}") from None

    # As a server names it. It also keeps apart the ids of two owners' models of one name.
    arguments["served_model_name"] = config.model_name

    differences = [f"its {gate} is not checked" for gate in _OTHER_GATES if getattr(config, gate) is not None]
    if config.startup_rpc_checks and str(arguments.get("worker_extension_cls")).startswith("tests."):
        differences.append(f"{arguments.pop('worker_extension_cls')}, from vLLM's tests, is not loaded")
    if arguments.get("max_model_len") == -1:
        differences.append("max_model_len is the model's own, and is not fitted to the GPU")
        del arguments["max_model_len"]
    is_followed = arguments.get("prefill_context_parallel_size", 1) == 1
    if not is_followed:
        differences.append("the ledger and logprobs checks are off: the ledger cannot follow a split prefill")
    objections = _objections(config, arguments)
    differences += [f"its threshold is not gated on: {objection}" for objection in objections]

    gsm8k = {
        "harness": "vllm",
        "questions": min(config.num_questions, Gsm8k().questions),
        "shots": config.num_fewshot,
        "max_new_tokens": config.max_tokens,
        "answer_prefix": config.gen_prefix,
        "apply_chat_template": config.use_chat_completions,
        "min_accuracy": None if objections else max(config.accuracy_threshold - config.tolerance, 0),
        "ledger": is_followed,
        "unlike_source": differences,
    }
    if config.use_chat_completions:
        gsm8k["chat_template_kwargs"] = arguments.get("default_chat_template_kwargs", {})
    return {
        "model": config.model_name,
        "gpu": "local",
        **_axes_and_engine(arguments),
        "env": config.env or {},
        "checks": [*DEFAULT_CHECKS, "gsm8k"] if is_followed else ["geometry", "gsm8k"],
        "reference": "cold-prefill",  # transformers would know nothing of the server's arguments
        "required": True,
        "gsm8k": gsm8k,
    }


def _objections(config: Config, arguments: dict[str, Any]) -> list[str]:
    """Why the threshold was earned in a way that kvguard cannot repeat."""
    objections = []
    if config.temperature != 0:
        objections.append("it was earned by sampling, and kvguard decodes greedily")
    if arguments.get("revision"):
        objections.append(f"it was earned on revision {arguments['revision']}, which kvguard does not fetch")
    if config.use_chat_completions:
        objections += [f"kvguard's chats have no {name}" for name in _CHAT_CHANGERS if name in arguments]
    return objections


def _axes_and_engine(arguments: dict[str, Any]) -> dict[str, Any]:
    engine = {name: value for name, value in arguments.items() if name not in server_arguments.CHAT_ONLY}
    attention = engine.get("attention_config") or {}
    if "backend" in attention and "attention_backend" not in engine:
        engine["attention_backend"] = attention["backend"]
        engine["attention_config"] = {key: value for key, value in attention.items() if key != "backend"}
    named = {
        axis: value
        for name, axis in server_arguments.AXES.items()
        if (value := engine.pop(name, None)) is not None
    }
    if (length := engine.pop("max_model_len", None)) is not None:
        named["length"] = f"reduced:{length}"
    # vLLM's own choice, since kvguard's small steps are too small for some images and drafters.
    engine.setdefault("max_num_batched_tokens", None)
    return {**named, "engine": engine}
