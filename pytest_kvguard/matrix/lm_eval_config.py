"""The YAML files of vLLM's .buildkite/lm-eval-harness/configs, read as suites."""

from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import Field, JsonValue, field_validator

from pytest_kvguard import files
from pytest_kvguard.errors import SetupError
from pytest_kvguard.matrix.case import DEFAULT_CHECKS
from pytest_kvguard.matrix.settings import Count, Gsm8k, Share, Strict

_SUPPORTED = "kvguard runs the gsm8k task on text prompts; see docs/accuracy.md"


class Metric(Strict):
    name: Literal["exact_match,strict-match", "exact_match,flexible-extract"]
    value: Share


class Task(Strict):
    name: str
    metrics: list[Metric] = Field(min_length=1)

    @field_validator("name")
    @classmethod
    def _is_gsm8k(cls, name: str) -> str:
        if name != "gsm8k":
            raise ValueError(f"the task {name!r} is not supported ({_SUPPORTED})")
        return name


class Config(Strict):
    """Defaults are those of the harness that reads these files in vLLM's CI."""

    model_name: str
    tasks: list[Task] = Field(min_length=1)
    num_fewshot: int = 5
    limit: Count | None = None
    rtol: Share = 0.08
    backend: Literal["vllm"] = "vllm"
    apply_chat_template: Literal[False] = False
    fewshot_as_multiturn: bool = False  # means nothing without a chat template
    trust_remote_code: bool = False
    enforce_eager: bool = True
    kv_cache_dtype: str = "auto"
    max_model_len: Count = 4096
    moe_backend: str | None = None
    env_vars: dict[str, JsonValue] = {}


def as_block(path: Path) -> dict[str, Any]:
    try:
        data = yaml.safe_load(files.read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(data, dict):
        raise SetupError(f"{path} is not an lm-eval-harness config: it needs model_name and tasks.")
    if unsupported := [str(key) for key in data if key not in Config.model_fields]:
        raise SetupError(
            f"{path}: the key {', '.join(map(repr, unsupported))} is not supported ({_SUPPORTED})."
        )
    config = files.parse(Config, data, path)
    questions = min(config.limit or Gsm8k().questions, Gsm8k().questions)
    protocol = {"questions": questions, "shots": config.num_fewshot}
    published = [
        {
            **protocol,
            "score": metric.value,
            "scoring": metric.name.partition(",")[2],
            "floor": metric.value * (1 - config.rtol),
            "source": path.name,
        }
        for task in config.tasks
        for metric in task.metrics
    ]
    return {
        "model": config.model_name,
        "gpu": "local",
        "length": f"reduced:{config.max_model_len}",
        "eager": config.enforce_eager,
        "kv_cache_dtype": config.kv_cache_dtype,
        "engine": config.model_dump(include={"trust_remote_code", "moe_backend"}, exclude_defaults=True),
        "env": config.env_vars,
        "checks": [*DEFAULT_CHECKS, "gsm8k"],
        "required": True,
        "gsm8k": {**protocol, "add_bos_token": True, "published": published},
    }
