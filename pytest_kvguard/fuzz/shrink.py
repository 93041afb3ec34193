"""Reduces a failing schedule to a few short requests, and its engine to a few settings."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pytest_kvguard.domain import images
from pytest_kvguard.domain.schedule import Request, Workload
from pytest_kvguard.fuzz import variations

Thing = TypeVar("Thing")
Settings = dict[str, Any]  # the keys of a [[matrix]] table

_PLAIN = Request(name="", prompt=[], max_tokens=1)
_OPTIONAL = (
    "abort_after", "stop_after", "allowed_token_ids", "max_tokens", "step", "priority", "adapter",
    "salt", "embedded", "n", "prompt_logprobs", "fails_to_load", "grammar",
)  # fmt: skip
_TRIES_OF_SETTINGS = 12  # each builds an engine
_PLAIN_AXES = {"speculation": "none", "kv_cache_dtype": "auto", "eager": True, "tensor_parallel": 1}


def shrink(
    workload: Workload, still_fails: Callable[[Workload], bool], tries: int = 120, block_size: int = 16
) -> Workload:
    return _smallest(workload, lambda each: _simpler_schedules(each, block_size), still_fails, tries)


def shrink_settings(settings: Settings, still_fails: Callable[[Settings], bool]) -> Settings:
    return _smallest(settings, _simpler_settings, still_fails, _TRIES_OF_SETTINGS)


def _smallest(
    thing: Thing,
    simpler: Callable[[Thing], Iterator[Thing]],
    still_fails: Callable[[Thing], bool],
    tries: int,
) -> Thing:
    """Goes round the simplifications, and keeps each under which it still fails, until none does."""
    position = failures = 0
    for _ in range(tries):
        candidates = list(simpler(thing))
        if failures >= len(candidates):
            break
        position %= len(candidates)
        if still_fails(candidates[position]):
            thing, failures = candidates[position], 0
        else:
            position, failures = position + 1, failures + 1
    return thing


def _simpler_schedules(workload: Workload, block_size: int) -> Iterator[Workload]:
    if workload.reset_before or workload.sleep_before:
        yield dataclasses.replace(workload, reset_before=(), sleep_before={})
    for wave in workload.interruptions:
        others = {number: each for number, each in workload.interruptions.items() if number != wave}
        yield dataclasses.replace(workload, interruptions=others)
    requests = list(workload.requests)
    for dropped in reversed(requests):
        if (rest := variations.without(workload, dropped)).requests:
            yield rest
    for index, request in enumerate(requests):
        for simpler in _simpler_requests(request, block_size):
            yield dataclasses.replace(workload, requests=[*requests[:index], simpler, *requests[index + 1 :]])
    # Prompts that share blocks go on sharing them only if all lose the same ones.
    if any(len(each.prompt) > block_size for each in requests):
        cut = [dataclasses.replace(each, prompt=each.prompt[block_size:] or each.prompt) for each in requests]
        if not any(images.are_in(each.prompt) for each in requests):
            yield dataclasses.replace(workload, requests=cut)


def _simpler_requests(request: Request, block_size: int) -> Iterator[Request]:
    for name in _OPTIONAL:
        if getattr(request, name) != getattr(_PLAIN, name):
            yield dataclasses.replace(request, **{name: getattr(_PLAIN, name)})
    length = len(request.prompt)
    past_an_edge = (length - 1) // block_size * block_size + 1
    for shorter in dict.fromkeys((length // 2, length - block_size, past_an_edge)):
        if 0 < shorter < length and not images.are_in(request.prompt[shorter:]):
            yield dataclasses.replace(request, prompt=request.prompt[:shorter])


def _simpler_settings(settings: Settings) -> Iterator[Settings]:
    for axis, plain in _PLAIN_AXES.items():
        if settings.get(axis, plain) != plain:
            yield settings | {axis: plain}
    engine = settings.get("engine", {})
    for name in reversed(engine):
        yield settings | {"engine": {other: value for other, value in engine.items() if other != name}}
