"""Upstream bugs that any model of some kind has, so that no suite can list the cases.

Unlike a suite's known failure, one of these is never owed. So only a finding that names the very place may
stand here: a wrong logprob could have any cause, unless it carries the fact of such a finding.
"""

from pytest_kvguard.checks import events
from pytest_kvguard.domain.dependencies import (
    AFTER_FAILED_LOAD,
    DRAFTS_AT_FIRST_TOKEN,
    EARLIER_TURNS_REASON,
    LAST_TOKEN_AFTER_CHUNK,
    ONE_TOKEN_PROMPT,
    PAST_THE_LENGTH,
    RELOADED_ADAPTER,
)
from pytest_kvguard.domain.settings import VLLM_SOURCE, KnownFailure
from pytest_kvguard.support import installation

_EXAMPLE_CONNECTOR = f"{VLLM_SOURCE}/distributed/kv_transfer/kv_connector/v1/example_connector.py"
_BUGS = (
    # Chunked-local attention makes more rows than FlashInfer's builder has room for.
    KnownFailure(
        rule="buffers-cover-batch",
        facts=("chunk-rows",),
        message="builder.paged_kv_last_page_len of",
        vllm=">=0.24,<0.37",
        link="https://github.com/vllm-project/vllm/issues/49980",
    ),
    # A block's hash covers an adapter's name and path, and not its weights.
    *(
        KnownFailure(
            rule=rule,
            facts=(RELOADED_ADAPTER,),
            vllm=">=0.24,<0.37",
            link="https://github.com/vllm-project/vllm/issues/42125",
        )
        for rule in (
            "no-hit-across-weights",
            "cache-hit-holds-chain",
            "load-holds-chain",
            "matches-reference",
        )
    ),
    # After a failed synchronous load, the second runner rewinds only the host's count of computed tokens.
    *(
        KnownFailure(
            rule=rule,
            facts=(AFTER_FAILED_LOAD,),
            vllm=">=0.24,<0.36",
            link="https://github.com/vllm-project/vllm/issues/49250",
        )
        for rule in ("inputs-match-request", "matches-reference", "no-crash", "request-finishes")
    ),
    # A stream's next input does not clear the stop_reason of the turn before.
    KnownFailure(
        rule="ends-for-its-reason",
        facts=(EARLIER_TURNS_REASON,),
        vllm=">=0.24,<0.37",
        link="https://github.com/vllm-project/vllm/pull/57584",
    ),
    # After a chunk, the first runner gives a drafter the prompt's last token in place of its next.
    KnownFailure(
        rule="drafter-follows-target",
        facts=(LAST_TOKEN_AFTER_CHUNK,),
        vllm=">=0.24,<0.35",
        link="https://github.com/vllm-project/vllm/blob/v0.24.0/vllm/v1/spec_decode/llm_base_proposer.py#L982",
    ),
    # A DFlash head's masks past the length take the table's last column, and so overwrite that block.
    KnownFailure(
        rule="drafter-follows-target",
        facts=(PAST_THE_LENGTH,),
        vllm=">=0.24,<0.36",
        link=f"{VLLM_SOURCE}/v1/worker/gpu/spec_decode/dflash/speculator.py#L901",
    ),
    # A prompt of one token is padded with placeholder drafts, and a state layer takes them in for good.
    *(
        KnownFailure(
            rule=rule,
            facts=(*facts, DRAFTS_AT_FIRST_TOKEN),
            vllm=">=0.24,<0.37",
            link=f"{VLLM_SOURCE}/v1/core/sched/scheduler.py#L1404",
        )
        for rule, facts in (("state-holds-chain", ["wrong-position"]), ("matches-reference", []))
    ),
    # Lightning attention takes a prompt of one token for a decode, and clears only a prefill's state.
    *(
        KnownFailure(
            rule=rule,
            facts=(ONE_TOKEN_PROMPT,),
            message=message,
            vllm=">=0.35,<0.37",
            link=f"{VLLM_SOURCE}/v1/attention/backends/linear_attn.py#L224",
        )
        for rule, message in (("state-holds-chain", "LINEAR_ATTN"), ("matches-reference", ""))
    ),
    # A hybrid's last chunk needs more state blocks than its length was fitted for.
    KnownFailure(
        rule="request-finishes",
        facts=(events.PREEMPTED_ALONE, events.NEAR_FULL_LENGTH, events.WITH_STATES, events.SCORES_PROMPT),
        vllm=">=0.35,<0.37",
        link="https://github.com/vllm-project/vllm/issues/52520",
    ),
    # A shutdown drops the model, but not the manager of adapters, which holds it too.
    KnownFailure(
        rule="shutdown-frees-memory",
        message="weights are still held by runner.lora_manager.",
        vllm=">=0.24,<0.37",
        link=f"{VLLM_SOURCE}/v1/worker/gpu/model_runner.py#L2596",
    ),
    # It files keys under their tokens alone.
    KnownFailure(
        rule="no-hit-across-salts", facts=("ExampleConnector",), vllm=">=0.24,<0.37", link=_EXAMPLE_CONNECTOR
    ),
)


def in_this_release() -> list[KnownFailure]:
    return [bug for bug in _BUGS if bug.applies_to(installation.vllm_release())]
