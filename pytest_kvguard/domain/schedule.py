"""A workload, and what comes back from running one."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_kvguard.domain.dependencies import Adapter as Adapter
from pytest_kvguard.domain.images import ImageLayout
from pytest_kvguard.domain.spec import SEARCHING_DRAFTERS
from pytest_kvguard.domain.steps import Activity as Activity
from pytest_kvguard.domain.steps import Ending as Ending
from pytest_kvguard.domain.steps import Scheduled as Scheduled
from pytest_kvguard.domain.steps import Step as Step

Logprobs = list[dict[int, float]]
# Under the ledger, without it, under it with no model runner, or losing one write of each prompt on purpose.
Mode = Literal["ledger", "plain", "dry", "lossy"]
# With requests in flight: a reset of the prefix cache, a pause, or a sleep.
Interruption = Literal["reset", "pause", "sleep"]
PREFILLER = "prefiller"
LARGE_STEP, MANY_REQUESTS = 2048, 100  # in tokens, and in requests at once


@dataclass(frozen=True, kw_only=True)
class Request:
    """It arrives `step` steps into its `wave`; a wave starts once the last has drained."""

    name: str
    prompt: Sequence[int]
    max_tokens: int = 4
    wave: int = 0
    step: int = 0
    priority: int = 0
    allowed_token_ids: Sequence[int] | None = None
    abort_after: int | None = None  # output tokens; 0 aborts one step after it arrives
    follows: str | None = None  # an earlier wave's request, whose prompt and output go in front of `prompt`
    min_hit: int = 0  # prompt tokens that must come from the prefix cache
    adapter: Adapter | None = None
    salt: str | None = None
    embedded: bool = False  # the prompt is sent as its tokens' embeddings
    n: int = 1  # one is greedy. Several are sampled, with a seed
    prompt_logprobs: bool = False
    continues: str | None = None  # an earlier wave's request, to whose stream `prompt` is the next input
    min_load: int = 0  # prompt tokens that must come from a connector
    fails_to_load: bool = False  # its first load is spoilt, and reported to the scheduler as failed
    handed_over: bool = False  # the prefiller computes its prompt, and this engine loads that
    # Output tokens, after which it ends as at an end-of-text token: the scheduler cannot see that coming.
    stop_after: int | None = None
    grammar: Sequence[int] | None = None  # the tokens that its structured output allows
    may_outrun_length: bool = False  # max_tokens need not fit, so that max_model_len has to end it

    @property
    def earlier(self) -> str | None:
        """The request whose tokens go in front of `prompt`."""
        return self.follows or self.continues

    @property
    def outputs(self) -> int:
        return min(self.stop_after or self.max_tokens, self.max_tokens)

    @property
    def longest_pattern(self) -> int:
        """For `stop_after`. Any finds a run of one token at the same output, so it varies."""
        return 1 + self.max_tokens % 2

    def whole_prompt(self, completions: Mapping[str, "Completion"], max_model_len: int) -> list[int]:
        """With the earlier request's tokens in front, as far as there is room."""
        if not self.earlier:
            return list(self.prompt)
        before = completions[self.earlier]
        if self.continues:  # a stream's next input takes the place of the last token that was sampled
            return [*before.prompt, *before.tokens[:-1], *self.prompt][:max_model_len]
        return [*before.prompt, *before.tokens, *self.prompt][: max_model_len - self.max_tokens]

    def samples(self) -> list["Request"]:
        """One for each of its completions."""
        return [dataclasses.replace(self, name=sample_name(self.name, index), n=1) for index in range(self.n)]


def sample_name(name: str, index: int) -> str:
    return f"{name}[{index}]" if index else name


@dataclass(frozen=True)
class Workload:
    """Requests that start on an idle engine, with its prefix cache empty."""

    name: str
    requests: Sequence[Request]
    events: Sequence[str] = ()  # what must be seen to happen
    reset_before: Sequence[int] = ()  # waves that start with a reset of the prefix cache
    pool_blocks: int | None = None  # all other blocks are held back while it runs
    sleep_before: Mapping[int, int] = field(default_factory=dict)  # waves that follow a sleep, with its level
    # Waves that follow a reload of the weights, and a reset. Any seed but 0 changes the weights.
    reload_before: Mapping[int, int] = field(default_factory=dict)
    # Waves that are interrupted, with how, and after how many steps.
    interruptions: Mapping[int, tuple[Interruption, int]] = field(default_factory=dict)
    # Its hits are due only if the pool, which has room for all of it, hands out no cached block meanwhile.
    expects_no_eviction: bool = False

    @property
    def samples(self) -> list[Request]:
        return [sample for request in self.requests for sample in request.samples()]

    @property
    def waves(self) -> list[int]:
        return sorted({request.wave for request in self.requests})

    def for_prefiller(self) -> "Workload":
        """As a router sends them: each prompt that is handed over, for one token."""
        requests = [
            Request(
                name=each.name,
                prompt=each.prompt,
                max_tokens=1,
                wave=each.wave,
                adapter=each.adapter,
                salt=each.salt,
                embedded=each.embedded,
                handed_over=True,
            )
            for each in self.requests
            if each.handed_over
        ]
        return dataclasses.replace(self, requests=requests, events=(), pool_blocks=None)

    def up_to(self, last_wave: int) -> "Workload":
        def kept(by_wave: Mapping[int, Any]) -> dict[int, Any]:
            return {wave: each for wave, each in by_wave.items() if wave <= last_wave}

        return dataclasses.replace(
            self,
            requests=[each for each in self.requests if each.wave <= last_wave],
            reset_before=[wave for wave in self.reset_before if wave <= last_wave],
            sleep_before=kept(self.sleep_before),
            reload_before=kept(self.reload_before),
            interruptions=kept(self.interruptions),
        )

    def weights_in(self, wave: int) -> int:
        reloads = [number for number in self.reload_before if number <= wave]
        return self.reload_before[max(reloads)] if reloads else 0

    @property
    def tokens(self) -> int:
        """About how many the engine computes."""
        return sum(len(request.prompt) - request.min_hit + request.max_tokens for request in self.samples)


@dataclass
class Completion:
    name: str
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: Logprobs = field(default_factory=list)
    text: str = ""
    finished: bool = False
    aborted: bool = False
    failed: bool = False  # vLLM ended it with an error
    cached_tokens: int = 0  # as vLLM tells its client, whether from the prefix cache or a connector
    prompt_logprobs: Logprobs = field(default_factory=list)  # from the prompt's second token on
    adapter: Adapter | None = None
    weights: int = 0
    is_masked: bool = False  # by a grammar, after which vLLM takes its logprobs
    reasons: tuple[str, int | str | None] | None = None  # vLLM's finish_reason and stop_reason

    def scored_prompt(self) -> "Completion":
        """Its prompt, as if that were the completion of its own first token."""
        return dataclasses.replace(
            self, prompt=self.prompt[:1], tokens=self.prompt[1:], logprobs=self.prompt_logprobs
        )


@dataclass
class Trace:
    """What the engine did with a workload."""

    completions: list[Completion]
    steps: list[Step]
    step_limit: int
    activity: Activity = field(default_factory=Activity)
    seconds: float = 0
    ending: Ending = field(default_factory=Ending)
    is_store_kept: bool = False  # a connector's, which no reset empties
    peer: "PeerRun | None" = None
    # By wave: how many steps had scheduled tokens when its interruption began, and when it ended.
    interrupted: dict[int, tuple[int, int]] = field(default_factory=dict)

    def step_of(self, request: str, position: int = 0) -> int | None:
        """The first in which that request ran that position, or one after it."""
        for step in self.steps:
            if any(
                each.request == request and each.computed + each.tokens > position for each in step.scheduled
            ):
                return step.number
        return None


@dataclass(frozen=True)
class PeerRun:
    """What the case's other engine did meanwhile."""

    name: str
    workload: Workload
    trace: Trace

    def label(self, request: str) -> str:
        return f"{request} in the {self.name}"


@dataclass(frozen=True)
class HandOver:
    """What a prefiller gives the decoder of one wave."""

    parameters: dict[str, dict[str, Any]]  # each request's kv_transfer_params, by name
    request_ids: dict[str, str]  # a router gives both engines the same, and some connectors go by it
    books: list[str]  # each rank's record of the bytes that it wrote, packed


@dataclass(frozen=True)
class Sizes:
    """What workloads are sized from: the geometry that vLLM built, and the features that were asked of it."""

    block_size: int
    kernel_block_size: int
    max_model_len: int
    usable_blocks: int
    max_num_seqs: int
    step_tokens: int
    vocabulary: int
    prefix_caching: bool = True
    chunked_prefill: bool = True
    drafts: int = 0
    drafter: str | None = None
    sliding_window: int | None = None  # the shortest reach of any group that has a limit
    groups: int = 1
    priorities: bool = False
    long_prefill_token_threshold: int = 0
    prompt_lookup: int = 0  # the longest n-gram that an ngram drafter looks for
    group_block_sizes: tuple[int, ...] = ()  # empty if each group has `block_size`
    state_groups: int = 0  # beside those, which hold a state in place of tokens
    state_block_size: int = 0  # 0 where a request's state stays in one block
    drafted_token: int | None = None  # the one that a twin's drafter always drafts
    features: frozenset[str] = frozenset()  # by their names in the table of features
    adapter_rank: int = 8
    recomputes_failed_loads: bool = False
    image: ImageLayout | None = None  # if the case is sent images
    match_unit: int = 0  # a hit may end at any multiple of it, inside a block
    decode_threshold: int = 1  # the longest query that a backend takes for a decode
    context_workspace: int = 0  # the cached tokens that MLA's prefill gathers at once
    replays_states: bool = False  # so that a draft's state takes no block
    # A core of its own runs ahead of its client, and vLLM cannot reset a request that a transfer holds.
    can_be_interrupted: bool = True
    can_score_prompts: bool = True
    retention_interval: int = 0  # a window or a state is kept at each multiple of it
    keeps_answer_states: bool = True  # the state at the last boundary that an answer crossed
    stages: int = 1  # of a pipeline
    prefill_interval: int = 1  # beside decodes, only one step in so many takes a prefill

    @property
    def chunk_alignment(self) -> int:
        """A state can be cached only where a chunk ends, so chunks are cut to whole blocks if they can be."""
        return self.state_block_size if 0 < self.state_block_size <= self.chunk_tokens else 1

    @property
    def chunk_tokens(self) -> int:
        """The most that a request is sure to get in one step, when it comes first."""
        return min(self.step_tokens, self.long_prefill_token_threshold or self.step_tokens)

    @property
    def has_connector(self) -> bool:
        return not self.features.isdisjoint(("connector", "offloading"))

    @property
    def has_model_drafter(self) -> bool:
        return self.drafter not in (None, *SEARCHING_DRAFTERS)

    def blocks_for(self, tokens: int) -> int:
        """In all groups together, before any window has given blocks back."""
        block_sizes = self.group_block_sizes or [self.block_size] * self.groups
        # A state group holds the state that it runs, and at most the one before that and a checkpoint.
        states = min(math.ceil(tokens / (self.state_block_size or max(tokens, 1))), 3)
        states += 0 if self.replays_states else self.drafts
        return sum(math.ceil(tokens / block_size) for block_size in block_sizes) + self.state_groups * states
