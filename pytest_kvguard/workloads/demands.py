"""Refuses a workload that has a mistake, or demands that no engine could meet, so that vLLM is not blamed."""

from collections.abc import Collection
from typing import get_args

from pytest_kvguard.domain import images
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.schedule import Interruption, Request, Sizes, Workload
from pytest_kvguard.workloads import interruptions

_NOT_IN_STREAMS = "n, embeddings, image, grammar, prompt_logprobs, hand-over or abort"


def require_valid(workload: Workload, sizes: Sizes, events: Collection[str]) -> None:
    """Of a workload that a test has written."""
    samples = {request.name: request for request in workload.samples}
    if not workload.requests or len(samples) < len(workload.samples):
        raise SetupError(
            f"The workload {workload.name!r} needs at least one request, and a different name for each."
        )
    if unknown := set(workload.events) - set(events):
        raise SetupError(f"Unknown event {', '.join(sorted(unknown))}. Use {', '.join(events)}.")
    if workload.sleep_before and "sleep" not in sizes.features:
        raise SetupError(f"The workload {workload.name!r} sleeps, which needs enable_sleep_mode.")
    if set(workload.sleep_before.values()) - {1, 2}:
        raise SetupError(f"The workload {workload.name!r} needs a level of 1 or 2 for each sleep.")
    _require_valid_interruptions(workload, sizes)
    for request in workload.requests:
        problems = _problems(request, sizes) | _problems_with_others(request, workload, samples)
        for problem, applies in problems.items():
            if applies:
                raise SetupError(f"The request {request.name!r} {problem}.")


def _require_valid_interruptions(workload: Workload, sizes: Sizes) -> None:
    for wave, (kind, step) in workload.interruptions.items():
        problems = {
            f"needs {interruptions.NEEDS}": not sizes.can_be_interrupted,
            "needs to be a reset, a pause or a sleep": kind not in get_args(Interruption),
            "needs a step of 1 or more": step < 1,
            "needs enable_sleep_mode": kind == "sleep" and "sleep" not in sizes.features,
            "needs a workload with no stream or pool_blocks, whose blocks stay held": kind != "pause"
            and (workload.pool_blocks or any(each.continues for each in workload.requests)),
        }
        for problem, applies in problems.items():
            if applies:
                raise SetupError(f"The interruption of wave {wave} in {workload.name!r} {problem}.")


def _problems(request: Request, sizes: Sizes) -> dict[str, object]:
    text = sizes.image.text(request.prompt) if sizes.image else request.prompt
    tokens, length = (
        [*text, *(request.allowed_token_ids or ()), *(request.grammar or ())],
        sizes.max_model_len,
    )
    least_outputs = 1 if request.may_outrun_length else request.max_tokens
    return {
        "has an empty prompt": not request.prompt and request.follows is None,
        "needs max_tokens of 1 or more, and a step of 0 or more": request.max_tokens < 1 or request.step < 0,
        "needs an n of 1 or more": request.n < 1,
        f"does not fit max_model_len {length}": len(request.prompt) + least_outputs > length,
        f"has a token outside 0 to {sizes.vocabulary - 1}": any(
            not 0 <= token < sizes.vocabulary for token in tokens
        ),
        "needs a stop_after of 1 or more, and then just one allowed token": request.stop_after is not None
        and (request.stop_after < 1 or len(request.allowed_token_ids or ()) != 1),
        "has a grammar, which needs the feature structured-output": request.grammar
        and "structured-output" not in sizes.features,
        "has a grammar, so it takes no allowed_token_ids or prompt_logprobs": request.grammar
        and (request.allowed_token_ids or request.prompt_logprobs),
        "has an empty salt": request.salt == "",
        "has an adapter, which needs enable_lora": request.adapter and "lora" not in sizes.features,
        "is embedded, which needs enable_prompt_embeds": request.embedded
        and "embeddings" not in sizes.features,
        "cannot both be embedded and have prompt_logprobs": request.embedded and request.prompt_logprobs,
        "holds an image, so it takes no embeddings": images.are_in(request.prompt) and request.embedded,
        "ends with an image, so it takes no prompt_logprobs": request.prompt_logprobs
        and sizes.image
        and sizes.image.is_at_end(request.prompt),
        "needs a connector to load from": (request.min_load or request.fails_to_load)
        and not (sizes.has_connector or request.handed_over),
        "is handed over, which needs a prefiller": request.handed_over and "hand-over" not in sizes.features,
        "is handed over, so it takes no n, follows or continues": request.handed_over
        and (request.n > 1 or request.earlier),
    }


def _problems_with_others(
    request: Request, workload: Workload, samples: dict[str, Request]
) -> dict[str, object]:
    earlier = samples.get(request.earlier or "", request)
    rivals = [other for other in workload.requests if other is not request and other.wave == request.wave]
    problems: dict[str, object] = {
        "follows no request of an earlier wave": request.earlier and earlier.wave >= request.wave,
        "has an adapter that another request of its wave has with other weights": request.adapter
        and any(
            other.adapter and other.adapter.name == request.adapter.name and other.adapter != request.adapter
            for other in rivals
        ),
    }
    if not request.continues:
        return problems
    emptyings = (*workload.reset_before, *workload.sleep_before, *workload.reload_before)
    stream = [each for each in workload.requests if each.name in (request.name, request.continues)]
    return problems | {
        "cannot both follow a request and continue one": request.follows,
        "continues a request that another continues too": any(
            other is not request and other.continues == request.continues for other in workload.requests
        ),
        "needs the adapter and salt of the request that it continues": (request.adapter, request.salt)
        != (earlier.adapter, earlier.salt),
        f"is part of a stream, which takes no {_NOT_IN_STREAMS}": len(stream) < 2
        or not all(map(_can_stream, stream)),
        "is part of a stream, which keeps its blocks, so no reset, sleep or reload can follow": any(
            wave > earlier.wave for wave in emptyings
        ),
    }


def _can_stream(request: Request) -> bool:
    is_text = not (request.embedded or images.are_in(request.prompt))
    is_plain = request.n == 1 and not (request.handed_over or request.prompt_logprobs or request.grammar)
    return is_text and is_plain and request.abort_after is None


def require_possible(workload: Workload, sizes: Sizes, may_be_refused: bool = True) -> None:
    """`may_be_refused` allows a stream an input that leaves no room for an output, which vLLM must refuse."""
    waves = {request.wave for request in workload.requests}
    upkeep = {
        "reset the cache": workload.reset_before,
        "sleep": workload.sleep_before,
        "reload the weights": workload.reload_before,
    }
    for action, before in upkeep.items():
        if absent := sorted(set(before) - waves):
            raise SetupError(f"The workload {workload.name!r} has no wave {absent[0]} to {action} before.")
    if absent := sorted(set(workload.interruptions) - waves):
        raise SetupError(f"The workload {workload.name!r} has no wave {absent[0]} to interrupt.")
    followed = {request.earlier for request in workload.requests}
    lengths: dict[str | None, int] = {}  # of each request once it has finished
    image_counts: dict[str | None, int] = {}
    for request in sorted(workload.samples, key=lambda request: request.wave):
        prompt = lengths.get(request.earlier, 0) + len(request.prompt)
        if request.continues:
            prompt -= 1  # the new input replaces the last output
        is_refused = may_be_refused and request.name not in followed and prompt >= sizes.max_model_len
        if request.continues and prompt + request.max_tokens > sizes.max_model_len and not is_refused:
            raise SetupError(f"The request {request.name!r} takes its stream past max_model_len.")
        lengths[request.name] = min(prompt + request.outputs, sizes.max_model_len)
        own_images = len(sizes.image.seeds(request.prompt)) if sizes.image else 0
        image_counts[request.name] = image_counts.get(request.earlier, 0) + own_images
        if image_counts[request.name] > images.IN_A_PROMPT:
            raise SetupError(f"The request {request.name!r} holds more than {images.IN_A_PROMPT} images.")
        if request.min_hit and request.min_hit >= prompt:
            raise SetupError(
                f"The request {request.name!r} needs a min_hit below its {prompt} prompt tokens: "
                "the last is always computed."
            )
        blocks = sizes.blocks_for(lengths[request.name] - 1)  # the last token is never written
        if workload.pool_blocks is not None and workload.pool_blocks < blocks:
            raise SetupError(f"The request {request.name!r} needs pool_blocks of {blocks} or more.")
