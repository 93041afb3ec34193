"""Seeded engines and request schedules. They lean towards full pools and the edges of blocks."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from pytest_kvguard.domain.schedule import Request, Sizes, Workload
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.fuzz import variations
from pytest_kvguard.models import families
from pytest_kvguard.models.spec import ModelSpec
from pytest_kvguard.workloads.builder import WorkloadBuilder

_NEED_VARIATIONS = ("connector", "offloading", "lora", "embeddings", "images", "sleep")


def engines(spec: EngineSpec, count: int, seed: int) -> Iterator[dict[str, Any]]:
    """Changes to a case that give it a small pool and budget. The suite's own engine arguments win."""
    for index in range(count):
        rng = random.Random(f"engine {seed} {index}")
        model, has_drafter = families.describe(spec.model), spec.speculation != "none"
        drawn = small_pool(rng, model, spec.block_size or 16, seed * count + index, has_drafter)
        policy = {"scheduling_policy": ("priority", "fcfs")[index % 2]}
        yield drawn | {"engine": drawn["engine"] | policy | spec.engine}


def small_pool(
    rng: random.Random, model: ModelSpec, block: int, seed: int, has_drafter: bool
) -> dict[str, Any]:
    blocks = rng.choice([4, 8, *range(10, 21)])
    chunk = block * rng.randint(1, max(blocks // 3, 2)) + rng.choice([0, 0, 3])
    step_tokens = chunk * 2 + rng.choice([0, 0, 5, block])
    engine: dict[str, Any] = {
        "seed": seed,
        "num_gpu_blocks_override": blocks + 1 + rng.randint(0, blocks // 4),
        "max_num_batched_tokens": step_tokens,
        "long_prefill_token_threshold": rng.choice([0, chunk, chunk, chunk]),
        "scheduling_policy": ("priority", "fcfs")[seed % 2],
        "async_scheduling": not has_drafter and rng.random() < 0.5,
    }
    length = "reduced"
    if not model.has_one_group:
        length = "autofit"  # with several groups, only vLLM knows how many blocks a length takes
        del engine["num_gpu_blocks_override"]
    return {"block_size": block, "length": f"{length}:{blocks * block}", "engine": engine}


def schedule(sizes: Sizes, seed: str) -> Workload:
    builder = WorkloadBuilder(f"fuzz {seed}", sizes, 0)
    rng, block, longest = builder.random, sizes.block_size, sizes.max_model_len
    stems = [builder.tokens(longest) for _ in range(rng.randint(2, 5))]
    # Between them the requests ask for about the whole pool, which is where the scheduler has to choose.
    demand = int(
        sizes.usable_blocks * block * rng.choice([rng.uniform(0.95, 1.3), rng.uniform(0.95, 1.3), 2])
    )
    cuts = sorted(rng.randint(0, demand) for _ in range(rng.choice([1, 1, 2, 4])))
    step = 0
    for index, (start, end) in enumerate(itertools.pairwise([0, *cuts, demand])):
        length = min(max(end - start, 1), longest - 2)
        if rng.random() < 0.5:  # most accounting slips show at a block's edge
            length = min(max(length // block * block + rng.randint(-3, 1), 1), longest - 2)
        shared = rng.choice([0, 0, 0, length, rng.randint(0, length)])
        prompt = rng.choice(stems)[:shared] + builder.tokens(length - shared)
        allowed = None
        if sizes.drafter and length > 4 and rng.random() < 0.7:  # so that drafts are made and accepted
            allowed = builder.tokens(1)
            prompt[-4:] = allowed * 4
        new_tokens = rng.randint(1, min(6, longest - length - 1))
        step += rng.choice([0, 1, 1, 2])
        builder.add(
            f"r{index}",
            prompt,
            new_tokens,
            step=step,
            # A newcomer that is no more urgent is served as under any other policy.
            priority=rng.randint(0, 2) - index if sizes.priorities else 0,
            allowed_token_ids=allowed,
            abort_after=rng.randrange(new_tokens) if rng.random() < 0.1 else None,
        )
    first_wave = list(builder.requests)
    if sizes.has_connector and rng.random() < 0.7:  # so that only the store has them
        builder.add("filler", builder.tokens(longest - 2), 1, wave=1)
    # Reading every request back shows whatever was left wrongly in the prefix cache.
    builder.requests += [
        Request(name=f"{request.name}-again", prompt=[], max_tokens=1, wave=2, follows=request.name)
        for request in rng.sample(first_wave, len(first_wave))
    ]
    workload = builder.finish()
    if sizes.features.isdisjoint(_NEED_VARIATIONS):
        return workload
    return variations.with_features(workload, sizes, seed)
