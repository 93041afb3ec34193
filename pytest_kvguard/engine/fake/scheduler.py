"""A small scheduler with a prefix cache, a store and a drafter, so that fake events have causes."""

import dataclasses
import itertools
import math
from dataclasses import dataclass, field

from pytest_kvguard.domain.schedule import (
    Completion,
    Ending,
    Interruption,
    Request,
    Scheduled,
    Sizes,
    Step,
    Workload,
)

STEP_LIMIT = 5_000
LOGPROB = -1.0
Prefix = tuple[object, ...]


@dataclass(eq=False)
class _Running:
    request: Request
    done: Completion
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return self.done.prompt + self.done.tokens

    def output_at(self, position: int) -> int:
        allowed = self.request.allowed_token_ids or self.request.grammar
        return allowed[0] if allowed else 3 + position % 200


class Scheduler:
    """First come, first served, with one KV group. A test overrides the public methods to break it."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.steps: list[Step] = []
        self.completions: dict[str, Completion] = {}
        self.free = list(range(1, sizes.usable_blocks + 1))  # the next to be handed out comes first
        self.ending = Ending(has_loads_in_steps=sizes.has_connector)
        self.interrupted: dict[int, tuple[int, int]] = {}
        self._cached: dict[Prefix, int] = {}
        self._stored: set[Prefix] = set()
        self._waiting: list[_Running] = []
        self._running: list[_Running] = []

    def run(self, workload: Workload) -> None:
        if workload.pool_blocks:  # a block here stands for one in each group
            del self.free[workload.pool_blocks // self.sizes.groups :]
        for number in sorted({request.wave for request in workload.requests}):
            if number in (*workload.reset_before, *workload.sleep_before, *workload.reload_before):
                self.reset_prefix_cache()
            if not self._run_wave(workload, number):
                return

    def reset_prefix_cache(self) -> None:
        self._cached.clear()
        self._stored.clear()

    def interrupt(self, kind: Interruption) -> None:
        if kind == "pause":
            return
        victims = list(self._running)
        for victim in victims:
            self._release(victim)
        self._waiting[:0] = victims
        self.steps.append(Step([], [victim.request.name for victim in victims]))
        self.reset_prefix_cache()

    def extra_keys(self, request: Request) -> Prefix:
        return request.salt, request.adapter

    def block_hash(self, prefix: list[int]) -> Prefix:
        """That of the last block of `prefix`."""
        return tuple(prefix)

    def find_hit(self, hashes: list[Prefix]) -> list[int]:
        blocks = [self._cached[each] for each in itertools.takewhile(self._cached.__contains__, hashes)]
        return blocks[:-1] if self.sizes.has_model_drafter else blocks

    def find_stored(self, hashes: list[Prefix]) -> int:
        """How many of these blocks a connector could load."""
        count = len(list(itertools.takewhile(self._stored.__contains__, hashes)))
        return count - self.sizes.has_model_drafter if self.sizes.has_connector else 0

    def _hashes(self, running: _Running, end: int) -> list[Prefix]:
        """Of its whole blocks up to that position."""
        size, keys = self.sizes.block_size, self.extra_keys(running.request)
        return [(*keys, self.block_hash(running.tokens[:edge])) for edge in range(size, end + 1, size)]

    def free_blocks(self, blocks: list[int]) -> None:
        self.free += reversed(blocks)

    @property
    def _working_steps(self) -> int:
        return sum(bool(step.scheduled) for step in self.steps)

    def _run_wave(self, workload: Workload, number: int) -> bool:
        wave = [request for request in workload.samples if request.wave == number]
        kind, due_at = workload.interruptions.get(number, (None, None))
        for step in range(STEP_LIMIT):
            for request in wave:
                if request.step == step:
                    self._add(request)
            if kind and step == due_at:
                before = self._working_steps
                self.interrupt(kind)
                self.interrupted[number] = before, self._working_steps
            is_busy = bool(self._waiting or self._running) and self._step()
            if not is_busy and all(request.step <= step for request in wave):
                break
        return not self._waiting and not self._running

    def _add(self, request: Request) -> None:
        prompt = request.whole_prompt(self.completions, self.sizes.max_model_len)
        done = Completion(request.name, prompt, is_masked=bool(request.grammar))
        self.completions[request.name] = done
        if request.prompt_logprobs:
            done.prompt_logprobs = [{0: LOGPROB, token: LOGPROB} for token in done.prompt[1:]]
        done.finished = len(done.prompt) == self.sizes.max_model_len
        if not done.finished:
            self._waiting.append(_Running(request, done))

    def _step(self) -> bool:
        """Gives whether anything happened."""
        budget, shares, preempted = self.sizes.step_tokens, [], []
        failed_before = len(self.ending.failed_loads)
        for running in list(self._running):
            while budget and running in self._running:
                if share := self._schedule(running, budget, is_admitted=False):
                    shares.append((running, share))
                    budget -= share.tokens
                    break
                victim = self._running[-1]
                self._release(victim)
                self._waiting.insert(0, victim)
                preempted.append(victim.request.name)
        while budget and self._waiting and not preempted and len(self._running) < self.sizes.max_num_seqs:
            if not (share := self._admit(self._waiting[0], budget)):
                break
            shares.append((self._running[-1], share))
            budget -= share.tokens
        self.steps.append(Step([share for _, share in shares], preempted))
        for running, share in shares:
            self._advance(running, share)
        return bool(shares or preempted or len(self.ending.failed_loads) > failed_before)

    def _admit(self, waiting: _Running, budget: int) -> Scheduled | None:
        """As in vLLM, the whole prompt must fit the pool, though it takes its blocks chunk by chunk."""
        size, length = self.sizes.block_size, len(waiting.tokens)
        hashes = self._hashes(waiting, length - 1)
        if waiting.request.prompt_logprobs:  # which only computed tokens have
            hashes = []
        hit = self.find_hit(hashes)
        free = [block for block in self.free if block not in hit]
        if math.ceil(length / size) - len(hit) > len(free):
            return None
        if not self.sizes.chunked_prefill and length - len(hit) * size > budget:
            return None
        loaded = max(self.find_stored(hashes) - len(hit), 0) * size
        if loaded and waiting.request.fails_to_load and waiting.request.name not in self.ending.failed_loads:
            self.ending.failed_loads.append(waiting.request.name)
            loaded = 0
            if not self.sizes.recomputes_failed_loads:
                waiting.done.finished = waiting.done.failed = True
                self._waiting.remove(waiting)
                return None
        self.free, waiting.blocks, waiting.computed = free, hit, len(hit) * size + loaded
        self._running.append(waiting)
        if share := self._schedule(waiting, budget, is_admitted=True):
            self._waiting.remove(waiting)
            share = dataclasses.replace(share, loaded=loaded)
        else:
            self._release(waiting)
        return share

    def _schedule(self, running: _Running, budget: int, is_admitted: bool) -> Scheduled | None:
        sizes, known = self.sizes, len(running.tokens) - running.computed
        room = sizes.max_model_len - 1 - running.computed
        count = min(known + len(running.drafts), budget, sizes.chunk_tokens, room)
        lookahead = sizes.drafts if sizes.has_model_drafter else 0
        slots = min(running.computed + count + lookahead, sizes.max_model_len)
        needed = max(math.ceil(slots / sizes.block_size) - len(running.blocks), 0)
        if needed > len(self.free):
            return None
        new, self.free = self.free[:needed], self.free[needed:]
        self._cached = {prefix: block for prefix, block in self._cached.items() if block not in new}
        running.blocks += new
        told = list(running.blocks) if is_admitted else new
        drafts = max(count - known, 0)
        return Scheduled(running.request.name, running.computed, count, drafts, is_admitted, told)

    def _advance(self, running: _Running, share: Scheduled) -> None:
        request, done, size = running.request, running.done, self.sizes.block_size
        running.computed += share.tokens - share.drafts
        if running.computed == len(running.tokens):
            self._sample(running, running.drafts[: share.drafts])
        first = (share.computed - share.loaded) // size
        if first < running.computed // size:
            hashes = self._hashes(running, running.computed)[first:]
            self._stored.update(hashes)
            if self.sizes.prefix_caching:
                self._cached.update(zip(hashes, running.blocks[first:], strict=False))
        done.finished = len(done.tokens) == min(request.outputs, self.sizes.max_model_len - len(done.prompt))
        if not done.finished and request.abort_after is not None:
            done.aborted = len(done.tokens) >= request.abort_after
        if done.finished or done.aborted:
            self._release(running)

    def _sample(self, running: _Running, drafts: list[int]) -> None:
        for draft in [*drafts, None]:
            token = running.output_at(running.computed)
            running.done.tokens.append(token)
            running.done.logprobs.append({token: LOGPROB})
            if draft != token or len(running.done.tokens) == running.request.outputs:
                break
            running.computed += 1
        running.drafts = self._propose(running)

    def _propose(self, running: _Running) -> list[int]:
        tokens, count, run = running.tokens, self.sizes.drafts, self.sizes.prompt_lookup
        if self.sizes.has_model_drafter:  # it is wrong at every third position
            positions = range(len(tokens), len(tokens) + count)
            return [running.output_at(position) if position % 3 else 0 for position in positions]
        if self.sizes.drafter:
            for end in range(run, len(tokens)):
                if tokens[end - run : end] == tokens[-run:]:
                    return tokens[end : end + count]
        return []

    def _release(self, running: _Running) -> None:
        self._running.remove(running)
        shared = {block for other in self._running for block in other.blocks}
        self.free_blocks([block for block in running.blocks if block not in shared])
        running.blocks, running.computed, running.drafts = [], 0, []
