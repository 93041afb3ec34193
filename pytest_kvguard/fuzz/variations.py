"""Small changes to a schedule."""

import dataclasses
from collections.abc import Callable
from typing import Any

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.schedule import Adapter, Request, Sizes, Workload
from pytest_kvguard.workloads import demands
from pytest_kvguard.workloads.builder import WorkloadBuilder

_TRIES = 20
Change = Callable[[Workload, WorkloadBuilder], Workload]


def is_valid(workload: Workload, sizes: Sizes, may_be_refused: bool = False) -> bool:
    try:
        demands.require_valid(workload, sizes, workload.events)  # no variation adds one
        demands.require_possible(workload, sizes, may_be_refused)
    except SetupError:
        return False
    return _streams_leave_room(workload, sizes)


def _streams_leave_room(workload: Workload, sizes: Sizes) -> bool:
    """A stream keeps its seat and its blocks to the end of the workload."""
    streamed = {each.continues for each in workload.requests} - {None}
    parts = [each for each in workload.requests if each.continues or each.name in streamed]
    held = sum(sizes.blocks_for(len(each.prompt) + each.max_tokens + sizes.drafts) for each in parts)
    longest = max(len(each.prompt) + each.max_tokens for each in workload.requests) + 2 * sizes.block_size
    has_room = held + sizes.blocks_for(longest) <= sizes.usable_blocks and len(streamed) < sizes.max_num_seqs
    return not streamed or has_room


def varied(workload: Workload, sizes: Sizes, name: str) -> Workload:
    builder = WorkloadBuilder(f"variation {name}", sizes, 0)
    return dataclasses.replace(_changed(workload, builder, _CHANGES), name=f"fuzz {name}")


def with_features(workload: Workload, sizes: Sizes, seed: str) -> Workload:
    """About half of its requests come to use a feature, and most of those one that the engine was given."""
    builder = WorkloadBuilder(f"features {seed}", sizes, 0)
    for _ in range(builder.random.randint(1, 2 * len(workload.requests))):
        workload = _changed(workload, builder, [_other_feature])
    return _changed(workload, builder, [_upkeep]) if builder.random.random() < 0.3 else workload


def without(workload: Workload, dropped: Request) -> Workload:
    """Or those that go on from it."""
    requests = [each for each in workload.requests if dropped.name not in (each.name, each.earlier)]
    return dataclasses.replace(workload, requests=requests)


def _changed(workload: Workload, builder: WorkloadBuilder, changes: list[Change]) -> Workload:
    """A change that makes it invalid is drawn again."""
    tried = (builder.random.choice(changes)(workload, builder) for _ in range(_TRIES))
    return next((each for each in tried if each != workload and is_valid(each, builder.sizes)), workload)


def _with(workload: Workload, old: Request, **fields: Any) -> Workload:
    requests = [dataclasses.replace(each, **fields) if each is old else each for each in workload.requests]
    return dataclasses.replace(workload, requests=requests)


def _any_with_prompt(workload: Workload, builder: WorkloadBuilder) -> Request:
    return builder.random.choice([each for each in workload.requests if each.prompt] or workload.requests)


def _other_length(workload: Workload, builder: WorkloadBuilder) -> Workload:
    rng, block, request = builder.random, builder.sizes.block_size, _any_with_prompt(workload, builder)
    change = rng.choice([-1, 1]) * rng.choice([rng.randint(1, 3), block, block, 2 * block, 3 * block])
    length = min(max(len(request.prompt) + change, 1), builder.sizes.max_model_len - request.max_tokens - 1)
    return _with(workload, request, prompt=[*request.prompt, *builder.tokens(length)][:length])


def _other_timing(workload: Workload, builder: WorkloadBuilder) -> Workload:
    rng, request = builder.random, _any_with_prompt(workload, builder)
    choices: list[dict[str, Any]] = [
        {"step": max(request.step + rng.choice([-1, 1]), 0)},
        {
            "max_tokens": rng.choice(
                [1, request.max_tokens + 1, request.max_tokens + builder.sizes.drafts + 4]
            )
        },
        {"stop_after": rng.randint(1, request.max_tokens), "allowed_token_ids": request.prompt[-1:] or [3]},
        {"abort_after": rng.choice([None, 0, rng.randrange(request.max_tokens)])},
        {"priority": rng.randint(-4, 4) if builder.sizes.priorities else 0},
    ]
    return _with(workload, request, **rng.choice(choices))


def _other_feature(workload: Workload, builder: WorkloadBuilder) -> Workload:
    rng, sizes, request = builder.random, builder.sizes, builder.random.choice(workload.requests)
    choices: list[dict[str, Any]] = [
        {"salt": rng.choice([None, "one", "two"])},
        {"n": rng.randint(1, 2) if all(each.earlier != request.name for each in workload.requests) else 1},
        {"prompt_logprobs": sizes.can_score_prompts and not request.prompt_logprobs},
        {"follows": None, "continues": request.earlier, "prompt": request.prompt or builder.tokens(2)},
    ]
    if "lora" in sizes.features:  # two names, each with two sets of weights
        choices += [{"adapter": Adapter(rng.choice("aaab"), rng.randint(0, 1), sizes.adapter_rank)}] * 16
    if "embeddings" in sizes.features:
        choices += [{"embedded": not request.embedded}] * 3
    if sizes.has_connector:
        choices += [{"fails_to_load": not request.fails_to_load}] * 6
    if sizes.image:
        choices += [{"prompt": [*sizes.image.tokens(rng.randrange(3)), *request.prompt]}] * 3
    return _with(workload, request, **rng.choice(choices))


def _another_request(workload: Workload, builder: WorkloadBuilder) -> Workload:
    """It shares a part of an earlier one's prompt."""
    rng, model = builder.random, _any_with_prompt(workload, builder)
    shared = list(model.prompt[: rng.choice([0, len(model.prompt), rng.randint(0, len(model.prompt))])])
    new = dataclasses.replace(
        model,
        name=f"r{len(workload.requests)}-{rng.randrange(100)}",
        prompt=shared + builder.tokens(rng.choice([1, 2, builder.sizes.block_size])),
        step=model.step + rng.randint(0, 3),
    )
    return dataclasses.replace(workload, requests=[*workload.requests, new])


def _another_wave(workload: Workload, builder: WorkloadBuilder) -> Workload:
    """A prompt comes again, perhaps after another has pushed it out of the pool."""
    rng, sizes, model = builder.random, builder.sizes, _any_with_prompt(workload, builder)
    wave = workload.waves[-1] + 1
    filler = Request(
        name=f"filler-{wave}", prompt=builder.tokens(sizes.max_model_len - 2), max_tokens=1, wave=wave
    )
    again = dataclasses.replace(model, name=f"again-{wave}", wave=wave + 1, step=0)
    more = [filler, again] if rng.random() < (0.8 if sizes.has_connector else 0.2) else [again]
    longer = dataclasses.replace(workload, requests=[*workload.requests, *more])
    changed = _other_feature(dataclasses.replace(workload, requests=[again]), builder).requests[0]
    return _with(longer, again, **vars(changed)) if rng.random() < 0.5 else longer


def _one_fewer(workload: Workload, builder: WorkloadBuilder) -> Workload:
    return without(workload, builder.random.choice(workload.requests))


def _upkeep(workload: Workload, builder: WorkloadBuilder) -> Workload:
    rng, wave = builder.random, builder.random.choice(workload.waves)
    if "sleep" in builder.sizes.features:
        return dataclasses.replace(workload, sleep_before={wave: rng.randint(1, 2)})
    return dataclasses.replace(workload, reset_before=[wave] if rng.random() < 0.2 else [])


_CHANGES: list[Change] = [
    *[_other_length] * 8,
    *[_other_timing] * 3,
    *(_other_feature, _another_request, _another_wave, _one_fewer, _upkeep),
]
