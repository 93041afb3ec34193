"""Upstream bugs that a hunt knows only on the engines that can have them. Elsewhere their signs are new."""

from collections.abc import Callable

from pytest_kvguard.domain.dependencies import IMAGE_OVER_CHUNK, LEFT_BY_PREEMPTION
from pytest_kvguard.domain.settings import VLLM_SOURCE, KnownFailure
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.models import families


def _connector(spec: EngineSpec) -> object:
    return spec.connector.get("kv_connector")


def _recomputes_failed_loads(spec: EngineSpec) -> bool:
    return spec.connector.get("kv_load_failure_policy") == "recompute"


def _zeroes_blocks(spec: EngineSpec) -> bool:
    """vLLM does beside states, and beside a cache of another precision, as an indexer's is."""
    model = families.describe(spec.model)
    return model.has_state or model.is_sparse


_BUGS: tuple[tuple[Callable[[EngineSpec], object], KnownFailure], ...] = (
    (
        lambda spec: (spec.model, spec.backend) == ("tiny-soft-cap", "FLASHINFER"),
        KnownFailure(
            rule="matches-reference",
            vllm=">=0.35,<0.37",
            link=f"{VLLM_SOURCE}/v1/attention/backends/flashinfer.py#L3211",
        ),
    ),
    (
        lambda spec: spec.model == "tiny-image-spans",
        KnownFailure(
            rule="request-finishes",
            facts=(IMAGE_OVER_CHUNK,),
            vllm=">=0.35,<0.37",
            link=f"{VLLM_SOURCE}/v1/core/sched/scheduler.py#L2268",
        ),
    ),
    (
        lambda spec: spec.engine.get("scheduling_policy") == "priority",
        KnownFailure(
            rule="load-holds-chain",
            facts=LEFT_BY_PREEMPTION,
            vllm=">=0.17",
            link="https://github.com/vllm-project/vllm/pull/43569",
        ),
    ),
    *(
        (
            lambda spec: _zeroes_blocks(spec) and _connector(spec) == "OffloadingConnector",
            KnownFailure(
                rule=rule,
                facts=facts,
                message=message,
                vllm="==0.35.*",
                link=f"{VLLM_SOURCE}/v1/worker/gpu/model_runner.py#L1401",
            ),
        )
        for rule, facts, message in (
            ("copy-waits-for-source", (), "in handle_preemptions"),
            ("load-holds-chain", ("unknown-bytes",), ""),  # the zeros were stored
        )
    ),
    (
        lambda spec: spec.engine.get("prefix_match_unit") and spec.length_kind == "autofit",
        KnownFailure(
            rule="request-finishes",
            facts=("never-scheduled", "with-states"),
            vllm=">=0.35,<0.37",
            link=f"{VLLM_SOURCE}/v1/core/single_type_kv_cache_manager.py#L1883",
        ),
    ),
    (
        lambda spec: spec.engine.get("enable_lora") and spec.engine.get("enable_sleep_mode"),
        KnownFailure(
            rule="no-crash",
            message="param = params_dict[name]",
            vllm=">=0.24,<0.37",
            link="https://github.com/vllm-project/vllm/issues/39934",
        ),
    ),
    (
        _recomputes_failed_loads,
        KnownFailure(
            rule="request-finishes",
            facts=("never-scheduled", "load-failed"),
            vllm="==0.35.*",
            link=f"{VLLM_SOURCE}/v1/core/sched/scheduler.py#L3868",
        ),
    ),
    *(
        (
            lambda spec: spec.model == "tiny-lightning" and spec.speculation != "none",
            KnownFailure(
                rule=rule,
                facts=facts,
                vllm=">=0.35,<0.37",
                link=f"{VLLM_SOURCE}/v1/worker/gpu/model_states/mamba_hybrid.py#L57",
            ),
        )
        for rule, facts in (
            ("state-holds-chain", ("state", "wrong-position")),
            ("state-holds-chain", ("state", "never-written")),
            ("cache-hit-holds-chain", ("state", "wrong-position")),
            ("cache-hit-holds-chain", ("state", "never-written")),
            ("scheduled-token-written", ("state", "unchanged")),
            ("matches-reference", ()),
        )
    ),
    (
        lambda spec: _connector(spec) == "ExampleConnector" and _recomputes_failed_loads(spec),
        KnownFailure(  # the runner has not gone back, and so runs off its table before the ledger can say so
            rule="kernel-in-bounds",
            message="_compute_slot_mappings_kernel",
            vllm=">=0.24,<0.36",
            link="https://github.com/vllm-project/vllm/issues/49250",
        ),
    ),
    (
        lambda spec: _connector(spec) == "ExampleConnector" and spec.speculation == "dflash",
        KnownFailure(
            rule="no-crash",
            message="FileNotFoundError",
            vllm=">=0.35,<0.37",
            link=f"{VLLM_SOURCE}/distributed/kv_transfer/kv_connector/v1/example_connector.py#L226",
        ),
    ),
    (
        lambda spec: _connector(spec) == "ExampleConnector",
        KnownFailure(
            rule="load-holds-chain",
            facts=("other-adapter",),
            vllm=">=0.24,<0.37",
            link=f"{VLLM_SOURCE}/distributed/kv_transfer/kv_connector/v1/example_connector.py",
        ),
    ),
)


def on_engine(spec: EngineSpec) -> list[KnownFailure]:
    return [bug for can_have, bug in _BUGS if can_have(spec)]
