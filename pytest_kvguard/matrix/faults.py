"""Every fault, with a case in which it applies and the rules that must catch it there."""

import re
from dataclasses import dataclass
from typing import Any

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.matrix.case import Case


@dataclass(frozen=True)
class Catch:
    """A finding that a fault must give."""

    check: str
    rule: str
    facts: tuple[str, ...] = ()

    def is_met_by(self, finding: Finding) -> bool:
        return (finding.check, finding.rule) == (self.check, self.rule) and {*self.facts} <= {*finding.facts}

    def __str__(self) -> str:
        return " ".join([f"{self.check}: {self.rule}", *(f"({fact})" for fact in self.facts)])


@dataclass(frozen=True)
class Fault:
    """A bug that can be put into vLLM. Every one of `caught_by` must fire; other rules may too."""

    kind: str
    effect: str
    case: Case
    caught_by: tuple[Catch, ...]
    is_virtual_only: bool = False  # a real GPU has no such rule, and may get it right by luck
    function: str | None = None  # of the scheduler or the pool, which some finding's history must name

    def is_told_by(self, findings: list[Finding]) -> bool:
        """In the history's fields, and in what the message shows of it."""
        named = re.compile(rf":\d+ {self.function}\b")
        return self.function is None or any(
            named.search(finding.message) and any(map(named.search, event.lines))
            for finding in findings
            for event in finding.history
        )

    @property
    def needs_graphs(self) -> bool:
        return not self.case.spec.eager


def _case(**axes: Any) -> Case:
    return Case(**{"backend": "FLASH_ATTN", "block_size": 16, "length": "autofit:512", "eager": True, **axes})


def _geometry(rule: str) -> Catch:
    return Catch("geometry", rule)


def _ledger(rule: str, *facts: str) -> Catch:
    return Catch("ledger", rule, facts)


_LOGPROBS = Catch("logprobs", "matches-reference")
_MLA = {"gpu": "b200", "model": "tiny-mla", "backend": "FLASHINFER_MLA"}
_PLAIN = _case()
_SPLIT = _case(**_MLA, block_size=128)
_GRAPHS = _case(eager=False)
_SLIDING = _case(model="tiny-sliding")
_HYBRID = _case(model="tiny-gdn", block_size=None)
_HAND_OVER = _case(
    engine={"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}},
    workloads=("hand-over",),
)
_OFFLOADING = _case(engine={"kv_offloading_size": 0.05}, workloads=("store-and-load",))
_SMALL_STORE = {
    "kv_connector": "SimpleCPUOffloadConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 360_000},
}
_EAGLE = _case(speculation="eagle", workloads=("speculation",))
_DEPENDENT = _case(
    engine={"enable_lora": True, "max_lora_rank": 8, "enable_prompt_embeds": True},
    workloads=("cache-salts", "adapters", "embeddings", "streaming-input"),
)
_SLEEPING = _case(engine={"enable_sleep_mode": True}, workloads=("sleep",))

FAULTS = {
    "block-size-mismatch": Fault(
        "stale geometry",
        "the table is built for 16-token blocks (vllm#34969)",
        _case(**_MLA, block_size=32),
        (_geometry("block-size-agrees"), _ledger("null-block-untouched"), _LOGPROBS),
    ),
    "stale-length": Fault(
        "stale geometry", "the runner never hears of the fitted length", _PLAIN, (_geometry("length-agrees"),)
    ),
    "unsplit-table": Fault(
        "block units",
        "block ids reach attention without being split into kernel blocks",
        _SPLIT,
        (_ledger("read-holds-chain"), _LOGPROBS),
    ),
    "narrow-table": Fault(
        "too narrow", "table rows are 128 tokens short", _PLAIN, (_geometry("table-covers-length"),)
    ),
    "unsupported-kernel-block": Fault(
        "backend geometry",
        "blocks are not split for a kernel that needs it",
        _SPLIT,
        (_geometry("kernel-block-supported"),),
    ),
    "null-block-counted": Fault(
        "capacity",
        "the pool is one block short (vllm#47272)",
        _PLAIN,
        (_geometry("pool-holds-request"),),
        function="__init__",
    ),
    "aliased-layers": Fault(
        "views",
        "two layers are bound to one tensor",
        _PLAIN,
        (_geometry("views-disjoint"), _ledger("write-changes-bytes", "layers-alike"), _LOGPROBS),
    ),
    "block-id-wraps": Fault(
        "overflow",
        "block ids keep only their low four bits when read",
        _PLAIN,
        (_ledger("read-holds-chain"), _LOGPROBS),
    ),
    "table-entry-past-pool": Fault(
        "overflow",
        "one table entry names the block after the last",
        _PLAIN,
        (_ledger("index-in-bounds", "table-entry"),),
    ),
    "read-past-end": Fault(
        "stale bytes",
        "a decode reads one slot past its last token",
        _PLAIN,
        (_ledger("reads-whole-context", "too-long"), _LOGPROBS),
    ),
    "stray-write": Fault(
        "padding",
        "something outside the step clears one live slot",
        _PLAIN,
        (_ledger("read-holds-bytes"), _LOGPROBS),
    ),
    "hash-ignores-parent": Fault(
        "prefix cache",
        "a block's hash leaves out the blocks before it",
        _PLAIN,
        (_ledger("cache-hit-holds-chain", "overwritten"), _LOGPROBS),
        function="hash_block_tokens",
    ),
    "evicted-block-stays-cached": Fault(
        "prefix cache",
        "a reused block keeps its old hash",
        _PLAIN,
        (_ledger("cache-hit-holds-chain", "overwritten"), _LOGPROBS),
        function="_maybe_evict_cached_block",
    ),
    "cache-never-hits": Fault(
        "prefix cache",
        "no cached block is ever found",
        _PLAIN,
        (Catch("workload", "cached-prefix-hits"),),
        function="get_cached_block",
    ),
    "reset-keeps-cache": Fault(
        "prefix cache",
        "a reset of the cache reports success and clears nothing",
        _PLAIN,
        (Catch("workload", "no-hit-after-reset"),),
        function="reset_prefix_cache",
    ),
    "block-handed-out-twice": Fault(
        "lifetime",
        "a block in use is allocated again",
        _PLAIN,
        (_ledger("write-is-exclusive"),),
        function="get_new_blocks",
    ),
    "window-freed-early": Fault(
        "lifetime",
        "sliding-window blocks are freed one block too soon",
        _SLIDING,
        (_ledger("block-is-owned", "read"), _ledger("read-holds-chain"), _LOGPROBS),
        function="get_num_skipped_tokens",
    ),
    "window-freed-a-token-early": Fault(
        "lifetime",
        "a sliding window's block is freed while its last token is still read",
        _SLIDING.replace(engine={"async_scheduling": False}, workloads=("decode-across-boundary",)),
        (_ledger("block-is-owned", "read"),),
        function="get_num_skipped_tokens",
    ),
    "live-block-zeroed": Fault(
        "lifetime",
        "a block in use is zeroed as if it were new",
        _PLAIN,
        (_ledger("write-is-exclusive", "zeroed"), _LOGPROBS),
    ),
    "dropped-write": Fault(
        "single slot",
        "one prompt token's slot is marked as padding",
        _PLAIN,
        (_ledger("scheduled-token-written", "no-slot"), _LOGPROBS),
    ),
    "dropped-kernel-write": Fault(
        "single slot",
        "the write kernel skips one token that the mapping names",
        _PLAIN,
        (_ledger("write-changes-bytes", "unchanged"), _LOGPROBS),
    ),
    "wrong-table-entry": Fault(
        "single slot",
        "one table entry names another block when read",
        _PLAIN,
        (_ledger("read-holds-chain"), _LOGPROBS),
    ),
    "decode-slot-shift": Fault(
        "single slot",
        "a decode that opens a block writes one slot late",
        _PLAIN,
        (_ledger("read-holds-chain"), _LOGPROBS),
    ),
    "wrong-decode-token": Fault(
        "inputs",
        "a decode runs another token than was sampled",
        _PLAIN,
        (_ledger("inputs-match-request", "sampled-token"), _LOGPROBS),
    ),
    "repeated-position": Fault(
        "inputs",
        "a decode runs at the position before its own",
        _PLAIN,
        (_ledger("inputs-match-request", "position"), _LOGPROBS),
    ),
    "layer-without-slots": Fault(
        "one layer",
        "one layer is given no slot mapping",
        _PLAIN,
        (_ledger("scheduled-token-written", "no-mapping"), _LOGPROBS),
    ),
    "layer-slot-shift": Fault(
        "one layer",
        "one layer writes one prompt token a slot early",
        _PLAIN,
        (_ledger("layers-write-alike"), _LOGPROBS),
    ),
    "other-groups-slots": Fault(
        "one layer",
        "one layer writes through another KV group's slot mapping",
        _SLIDING,
        (_ledger("read-holds-chain"), _LOGPROBS),
    ),
    "other-groups-table": Fault(
        "one layer",
        "one layer reads through another KV group's table",
        _SLIDING,
        (_ledger("read-holds-chain"), _LOGPROBS),
    ),
    "cache-scale-dropped": Fault(
        "quantised cache",
        "with an fp8 query, attention ignores the cache's scales (in Triton's, vllm#42580)",
        _case(backend="TRITON_ATTN", kv_cache_dtype="fp8"),
        (_LOGPROBS,),
    ),
    "mask-one-late": Fault(
        "quantised cache",
        "in a prefill, each token sees the next",
        _case(kv_cache_dtype="fp8", workloads=("scored-prompt",)),
        (Catch("logprobs", "ignores-later-tokens"),),
        is_virtual_only=True,
    ),
    "hash-ignores-salt": Fault(
        "block hash",
        "a block's hash leaves out the cache salt",
        _DEPENDENT,
        (Catch("workload", "no-hit-across-salts"),),
        function="generate_block_hash_extra_keys",
    ),
    "hash-ignores-adapter": Fault(
        "block hash",
        "a block's hash leaves out the adapter",
        _DEPENDENT,
        (
            _ledger("cache-hit-holds-chain", "other-adapter"),
            Catch("workload", "no-hit-across-weights"),
            _LOGPROBS,
        ),
        function="generate_block_hash_extra_keys",
    ),
    "hash-ignores-embeddings": Fault(
        "block hash",
        "a block's hash leaves out the prompt's embeddings",
        _DEPENDENT,
        (_ledger("cache-hit-holds-chain", "overwritten"), _LOGPROBS),
        function="generate_block_hash_extra_keys",
    ),
    "hash-ignores-images": Fault(
        "block hash",
        "a block's hash leaves out its images",
        _case(model="tiny-vision", workloads=("images",)),
        (
            _ledger("cache-hit-holds-chain", "overwritten"),
            Catch("workload", "no-hit-on-other-prefix"),
            _LOGPROBS,
        ),
        function="_gen_mm_extra_hash_keys",
    ),
    "stream-keeps-hash": Fault(
        "block hash",
        "a stream's next input replaces a token, and its block keeps its hash (vllm#49449)",
        _DEPENDENT,
        (_ledger("cache-hit-holds-chain", "overwritten"), _LOGPROBS),
        function="_update_request_as_session",
    ),
    "sleep-keeps-cache": Fault(
        "sleep",
        "the prefix cache is kept, though its memory is discarded",
        _SLEEPING,
        (_ledger("read-holds-bytes"), Catch("workload", "no-hit-after-reset"), _LOGPROBS),
        function="_reset_caches",
    ),
    "tables-lost-in-sleep": Fault(
        "sleep",
        "the block tables lie in memory that sleep discards (vllm#53508)",
        _SLEEPING,
        (Catch("engine", "kernel-in-bounds"),),
        is_virtual_only=True,
    ),
    "no-blocks-for-drafts": Fault(
        "drafter",
        "no blocks are set aside for the positions that the drafter runs ahead to",
        _EAGLE,
        (Catch("ledger", "block-is-owned", ("drafter",)),),
        function="allocate_slots",
    ),
    "drafter-ignores-rejections": Fault(
        "drafter",
        "the drafter goes on as if every draft had been accepted",
        _EAGLE,
        (_ledger("drafter-follows-target", "first-draft"), _ledger("drafter-follows-target", "token")),
    ),
    "drafter-skips-attention": Fault(
        "drafter",
        "the drafter's attention gives zeros in each pass after its first",
        _EAGLE,
        (_ledger("attention-matches-cache", "drafter", "later-pass"),),
    ),
    "position-on-two-ranks": Fault(
        "parallelism",
        "a context-parallel rank counts a decode's token as its own, though the other holds it",
        _case(
            model="tiny-mla",
            backend="FLASH_ATTN_MLA",
            tensor_parallel=2,
            engine={"decode_context_parallel_size": 2},
            workloads=("decode-across-boundary",),
        ),
        (_ledger("position-on-one-rank", "read"),),
    ),
    "load-misplaced": Fault(
        "connector",
        "two blocks are loaded into each other's places",
        _OFFLOADING,
        (_ledger("load-holds-chain", "other-chain"),),
        function="update_state_after_alloc",
    ),
    "stored-block-freed-twice": Fault(
        "connector",
        "a window's block that a store holds twice goes into the free queue twice (vllm#42571)",
        _SLIDING.replace(
            length="autofit:1664",
            engine={"max_num_batched_tokens": 256, "kv_transfer_config": _SMALL_STORE},
            workloads=("full-length", "store-and-load"),
        ),
        (Catch("workload", "blocks-return-to-pool"),),
        is_virtual_only=True,  # it takes a store that falls behind, and on an H100 it never fired
        function="free_blocks",
    ),
    "swapped-hand-over": Fault(
        "connector",
        "the prefiller names two of a request's blocks in the wrong order",
        _HAND_OVER,
        (_ledger("load-holds-chain", "other-chain"),),
        function="_connector_finished",
    ),
    "wrong-state-index": Fault(
        "state",
        "two decodes swap their states",
        _HYBRID,
        (_ledger("state-holds-chain", "other-chain"), _LOGPROBS),
    ),
    "initial-state-lost": Fault(
        "state",
        "each chunk of a prompt starts from no state",
        _HYBRID,
        (_ledger("state-holds-chain", "initial-state-lost"), _LOGPROBS),
    ),
    "stale-state-reused": Fault(
        "state",
        "a new request starts from what its block held",
        _HYBRID,
        (_ledger("state-holds-chain", "stale-on-reuse"), _LOGPROBS),
    ),
    "zeroing-skipped": Fault(
        "state",
        "a hybrid's new block of keys keeps its old bytes",
        _HYBRID,
        (_ledger("new-block-is-zeroed"),),
    ),
    "boundary-copy-skipped": Fault(
        "state",
        "a state is not carried into its next block",
        _HYBRID,
        (_ledger("state-holds-chain", "never-written"), _LOGPROBS),
    ),
    "wrong-accepted-count": Fault(
        "state",
        "state layers are told that no draft was accepted",
        _HYBRID.replace(speculation="ngram", workloads=("speculation",)),
        (_ledger("state-holds-chain", "wrong-position"), _LOGPROBS),
    ),
    "state-cached-off-boundary": Fault(
        "state",
        "a state from inside a block is cached as that of its end (vllm#43559)",
        _HYBRID,
        (_ledger("cache-hit-holds-chain", "wrong-position"), _LOGPROBS),
        function="_mamba_block_aligned_split",
    ),
    "graph-table-copied": Fault(
        "graphs",
        "each step's table is a new tensor",
        _GRAPHS,
        (_ledger("replay-reads-step", "block_table"), _ledger("read-holds-chain"), _LOGPROBS),
    ),
    "graph-slots-copied": Fault(
        "graphs",
        "each step's slot mapping is a new tensor",
        _GRAPHS,
        (_ledger("scheduled-token-written", "no-slot"), _LOGPROBS),
    ),
    "graph-schedule-copied": Fault(
        "graphs",
        "each step's schedule for FlashAttention 3 is a new tensor",
        _GRAPHS,
        (_ledger("replay-reads-step", "scheduler_metadata"),),
        is_virtual_only=True,
    ),
    "graph-lengths-freed": Fault(
        "graphs",
        "the lengths that a graph was captured with are freed",
        _GRAPHS,
        (Catch("engine", "graph-input-alive"),),
        is_virtual_only=True,
    ),
    "graph-longest-frozen": Fault(
        "graphs",
        "a graph is captured with its dummy batch's longest context",
        _GRAPHS,
        (Catch("engine", "no-crash"),),
        is_virtual_only=True,
    ),
    "graph-padding-writes": Fault(
        "graphs",
        "padding tokens keep the slots of the step before",
        _GRAPHS,
        (_ledger("write-is-exclusive", "padding"),),
    ),
    "graph-waits-in-capture": Fault(
        "graphs",
        "attention reads a value on the host",
        _GRAPHS,
        (Catch("engine", "graph-capturable"),),
        is_virtual_only=True,
    ),
    "dummy-step-writes": Fault(
        "padding",
        "a dummy step keeps a slot of the step before",
        _PLAIN,
        (_ledger("write-is-exclusive", "dummy-step"),),
    ),
    "pinned-buffer-reused": Fault(
        "streams",
        "every step's lengths are uploaded from one pinned buffer",
        _PLAIN,
        (Catch("engine", "host-waits-for-device"),),
        is_virtual_only=True,
    ),
    "events-ignored": Fault(
        "streams",
        "the host does not wait for events",
        _PLAIN,
        (Catch("engine", "host-waits-for-device"),),
        is_virtual_only=True,
    ),
}


def parse(text: str) -> tuple[str, int | None]:
    """NAME, or NAME@RANK for one rank alone."""
    match = re.fullmatch(r"([a-z-]+)(?:@([0-9]{1,3}))?", text.strip().lower())
    if not match or match[1] not in FAULTS:
        raise SetupError(
            f"Unknown fault {text!r}. Use one of {', '.join(FAULTS)}; add @RANK for one rank alone."
        )
    return match[1], int(match[2]) if match[2] else None
