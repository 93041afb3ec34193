"""Whether a workload finished, and whether the thing it aims at really happened."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from pytest_kvguard.checks import interruptions
from pytest_kvguard.domain import images
from pytest_kvguard.domain.dependencies import IMAGE_OVER_CHUNK, LOAD_FAILED
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.schedule import (
    LARGE_STEP,
    MANY_REQUESTS,
    PREFILLER,
    Completion,
    Request,
    Scheduled,
    Sizes,
    Trace,
    Workload,
)
from pytest_kvguard.domain.steps import Lapse

EVENTS = (
    "abort", "all-decoding", "chunk-beside-decode", "decode-across-boundary", "draft-accepted",
    "draft-rejected", "eviction", "last-position", "partial-hit", "preemption", "several-chunks",
    "unequal-decodes", "whole-hit",
    "abort-while-loading", "adapter", "cascade", "embeddings", "failed-load", "grammar", "hand-over", "image",
    "each-load-fails", "interruption", "load", "reload", "sleep",
    "context-chunks", "hit-inside-block", "large-step", "many-requests", "unequal-contexts",
)  # fmt: skip
PREEMPTED_ALONE, NEAR_FULL_LENGTH = "preempted-alone", "near-full-length"
WITH_STATES, SCORES_PROMPT = "with-states", "scores-prompt"


def check(workload: Workload, trace: Trace, sizes: Sizes) -> list[Finding]:
    own = _check_one(workload, trace, sizes)
    if peer := trace.peer:  # it comes first: if a prefiller got stuck, that is why the decoder missed its aim
        return [each.in_engine(peer.name) for each in _check_one(peer.workload, peer.trace, sizes)] + own
    return own


def _check_one(workload: Workload, trace: Trace, sizes: Sizes) -> list[Finding]:
    if wrong := next(_wrong_endings(workload, trace, sizes), None):
        return [wrong]
    lapses = [*interruptions.lapses(workload, trace), *trace.ending.lapses]
    if fault := trace.ending.pool_fault:
        message = f"Every request and transfer should be over, but {fault}."
        lapses.insert(0, Lapse("blocks-return-to-pool", message, block=trace.ending.pool_block))
    if lapses:
        return [
            _finding(workload, each.rule, each.message, request=each.request, block=each.block)
            for each in lapses
        ]
    owed = {*workload.events, "interruption"} if workload.interruptions else set(workload.events)
    if missing := sorted(owed - observed(trace, sizes, workload)):
        message = (
            f"The workload aims at {' and '.join(missing)}, "
            f"which did not happen in {len(trace.steps)} steps, so it tested nothing there."
        )
        return [_finding(workload, "event-happened", message)]
    return []


def _finding(workload: Workload, rule: str, message: str, **details: Any) -> Finding:
    return Finding(check="workload", rule=rule, message=message, workload=workload.name, **details)


def _wrong_endings(workload: Workload, trace: Trace, sizes: Sizes) -> Iterator[Finding]:
    """The later ones mostly follow from the first."""
    asked = {request.name: request for request in workload.samples}
    due_to_load = {each.name for each in workload.requests if each.handed_over and not each.fails_to_load}
    scheduled = {share.request for step in trace.steps for share in step.scheduled}
    preempted = {name for step in trace.steps for name in step.preempted}

    def finding(done: Completion, rule: str, what: str, facts: tuple[str, ...] = ()) -> Finding:
        message = f"Request {done.name!r} ({len(done.prompt)} prompt tokens) {what}"
        return _finding(workload, rule, message, facts=facts, request=done.name)

    for done in trace.completions:
        request = asked[done.name]
        if not (done.finished or done.aborted):
            progress = f"had {len(done.tokens)} outputs" if done.name in scheduled else "was never scheduled"
            yield finding(
                done,
                "request-finishes",
                f"{progress} after {trace.step_limit} steps. max_model_len is {sizes.max_model_len}, "
                f"and the pool has {sizes.usable_blocks} usable blocks of {sizes.block_size}.",
                _stall_facts(request, done, trace, sizes, scheduled),
            )
        if done.name in trace.ending.failed_loads and done.name in due_to_load:
            yield finding(
                done,
                "hand-over-succeeds",
                "could not be loaded from the prefiller. The decoder's log says why.",
            )
        must_fail = done.name in trace.ending.failed_loads and not sizes.recomputes_failed_loads
        # A preempted request loads again, and keeps what it gave before.
        has_undue_output = done.tokens and done.name not in preempted
        if must_fail and not done.aborted and (has_undue_output or not done.failed):
            yield finding(
                done,
                "failed-load-follows-policy",
                "should have ended with an error and no output, since its load failed and "
                f"kv_load_failure_policy is fail. It gave {len(done.tokens)} tokens.",
            )
        may_fail = must_fail or (done.failed and done.name in _beside_failed_loads(trace, sizes))
        if done.failed and not may_fail:
            yield finding(done, "request-finishes", "was ended with an error.")
        if (allowed := request.allowed_token_ids) and (strays := set(done.tokens) - set(allowed)):
            yield finding(
                done,
                "output-is-allowed",
                f"gave token {min(strays)}, and its allowed_token_ids are {sorted(allowed)}. "
                "Look at what moves with a request's row in the batch.",
            )
        wanted = min(request.outputs, sizes.max_model_len - len(done.prompt))
        if done.finished and not may_fail and len(done.tokens) != wanted:
            yield finding(done, "request-finishes", f"ended with {len(done.tokens)} of {wanted} tokens.")
        if (grammar := request.grammar) and (strays := set(done.tokens) - set(grammar)):
            yield finding(
                done,
                "output-follows-grammar",
                f"gave token {min(strays)}, and its grammar allows only {sorted(grammar)}.",
            )


def _beside_failed_loads(trace: Trace, sizes: Sizes) -> set[str]:
    """Those with a hit in the very step of a load that failed. They may share its blocks, and its error."""
    if sizes.recomputes_failed_loads or not trace.ending.has_loads_in_steps:
        return set()
    return {
        share.request
        for step in trace.steps
        if any(each.loaded and each.request in trace.ending.failed_loads for each in step.scheduled)
        for share in step.scheduled
        if share.admitted and share.computed > share.loaded
    }


def _stall_facts(
    request: Request, done: Completion, trace: Trace, sizes: Sizes, scheduled: set[str]
) -> tuple[str, ...]:
    preempted_alone = sum(list(step.preempted) == [done.name] and not step.scheduled for step in trace.steps)
    image_tokens = len(sizes.image.expanded) if sizes.image and images.are_in(done.prompt) else 0
    facts = {
        "never-scheduled": done.name not in scheduled,
        PREEMPTED_ALONE: preempted_alone > 1,
        NEAR_FULL_LENGTH: sizes.max_model_len - len(done.prompt) <= sizes.block_size,
        WITH_STATES: sizes.state_groups,
        SCORES_PROMPT: request.prompt_logprobs,
        IMAGE_OVER_CHUNK: image_tokens > sizes.chunk_tokens,
        LOAD_FAILED: done.name in trace.ending.failed_loads,
    }
    return tuple(fact for fact, holds in facts.items() if holds)


def observed(trace: Trace, sizes: Sizes, workload: Workload) -> set[str]:
    completions = {done.name: done for done in trace.completions}
    history: dict[str, list[Scheduled]] = defaultdict(list)
    events: set[str] = set()
    # Over pipeline stages, requests that began in different steps take turns for good.
    decoding: deque[set[str]] = deque(maxlen=sizes.stages)
    for step in trace.steps:
        shares = [share for share in step.scheduled if share.request in completions]
        prefills = [share for share in shares if share.computed < len(completions[share.request].prompt)]
        chunks = [
            share
            for share in prefills
            if not share.admitted or share.computed + share.tokens < len(completions[share.request].prompt)
        ]
        if chunks and len(prefills) < len(shares):
            events.add("chunk-beside-decode")
        if shares:
            decoding.append(set() if prefills else {share.request for share in shares})
        if set().union(*decoding) == completions.keys():
            events.add("all-decoding")
        if len(chunks) > 1:
            events.add("several-chunks")
        # Backends take any query that is no longer than a decode with its drafts for a decode.
        if len({share.tokens for share in shares if share.computed and share.tokens <= 1 + sizes.drafts}) > 1:
            events.add("unequal-decodes")
        events.update(_size_events(shares, sizes))
        for share in shares:
            history[share.request].append(share)
    preempted = interruptions.preempted_for_room(workload, trace)
    for name, shares in history.items():
        events.update(_own_events(completions[name], shares, sizes))
        if name in preempted and sum(share.admitted for share in shares) > 1:
            events.add("preemption")
    events.update(_cache_events(completions, history, sizes))
    events.update(_transfer_events(workload, trace))
    events.update(_feature_events(workload, completions))
    if interruptions.have_happened(workload, trace):
        events.add("interruption")
    if trace.activity.cascade_steps:
        events.add("cascade")
    return events


def _size_events(shares: list[Scheduled], sizes: Sizes) -> Iterator[str]:
    if sum(share.tokens for share in shares) >= LARGE_STEP:
        yield "large-step"
    if len(shares) > MANY_REQUESTS:
        yield "many-requests"
    longest_decode = max(sizes.decode_threshold, 1 + sizes.drafts)
    contexts = [share.computed for share in shares if share.computed and share.tokens > longest_decode]
    if len(set(contexts)) > 1:
        yield "unequal-contexts"
    if sum(contexts) > sizes.context_workspace > 0:
        yield "context-chunks"


def _transfer_events(workload: Workload, trace: Trace) -> Iterator[str]:
    shares = [share for step in trace.steps for share in step.scheduled]
    loaded = {share.request for share in shares if share.loaded}
    if loaded - set(trace.ending.failed_loads):  # the scheduler's count alone is only a promise
        yield "load"
    if trace.peer and trace.peer.name == PREFILLER:
        prefilled = {done.name for done in trace.peer.trace.completions if done.finished}
        if (loaded & prefilled) - set(trace.ending.failed_loads):
            yield "hand-over"
    if trace.ending.failed_loads:
        yield "failed-load"
    due_to_fail = {each.name for each in workload.requests if each.fails_to_load}
    if due_to_fail and due_to_fail <= set(trace.ending.failed_loads):
        yield "each-load-fails"
    # A connector that loads within the request's first step leaves no moment for an abort but that step.
    has_aborted_loader = any(done.aborted and done.name in loaded for done in trace.completions)
    if trace.ending.aborted_loads or (has_aborted_loader and trace.ending.has_loads_in_steps):
        yield "abort-while-loading"


def _feature_events(workload: Workload, completions: dict[str, Completion]) -> Iterator[str]:
    served = [each for each in workload.samples if each.name in completions and completions[each.name].tokens]
    if any(request.adapter for request in served):
        yield "adapter"
    if any(request.embedded for request in served):
        yield "embeddings"
    if any(request.grammar for request in served):
        yield "grammar"
    if any(images.are_in(request.prompt) for request in served):
        yield "image"
    if any(request.wave in workload.sleep_before for request in served):
        yield "sleep"
    if any(request.wave in workload.reload_before for request in served):
        yield "reload"


def _own_events(done: Completion, shares: list[Scheduled], sizes: Sizes) -> Iterator[str]:
    end = max(share.computed + share.tokens for share in shares)
    if done.aborted:
        yield "abort"
    if end >= sizes.max_model_len - 1:
        yield "last-position"
    if (end - 1) // sizes.block_size > (len(done.prompt) - 1) // sizes.block_size:
        yield "decode-across-boundary"
    # A step yields one token, and one more for each accepted draft.
    sampling = [share for share in shares if share.computed + share.tokens >= len(done.prompt)]
    if not any(share.drafts for share in sampling):
        return
    if len(done.tokens) > len(sampling):
        yield "draft-accepted"
    # Counting outputs would not do here, since max_tokens also cuts accepted drafts off.
    for earlier, later in itertools.pairwise(sampling):
        if not later.admitted and later.computed < earlier.computed + earlier.tokens:
            yield "draft-rejected"


def _cache_events(
    completions: dict[str, Completion], history: dict[str, list[Scheduled]], sizes: Sizes
) -> Iterator[str]:
    """An eviction shows as a prompt that comes again and misses, after blocks have changed hands."""
    earlier_prompts: list[list[int]] = []
    handed_out: set[int] = set()
    have_blocks_changed_hands = False
    for name, shares in history.items():
        prompt, hit = completions[name].prompt, shares[0].computed - shares[0].loaded
        is_repeat = prompt in earlier_prompts
        if hit % sizes.block_size:
            yield "hit-inside-block"
        if hit:
            yield "whole-hit" if is_repeat else "partial-hit"
        elif is_repeat and have_blocks_changed_hands and len(prompt) > sizes.block_size:
            yield "eviction"
        blocks = {block for share in shares for block in share.new_blocks if block}
        if not hit and blocks & handed_out:
            have_blocks_changed_hands = True
        handed_out |= blocks
        earlier_prompts.append(prompt)
