"""Puts a workload together, request by request."""

import enum
import random
from typing import Any

from pytest_kvguard.domain.errors import NotRunError
from pytest_kvguard.domain.schedule import Interruption, Request, Sizes, Workload

FIRST_ORDINARY_TOKEN = 3
_RUNS = 24


class Lack(enum.Enum):
    """What an engine may lack for a workload."""

    LENGTH = enum.auto()
    POOL = enum.auto()
    SECOND_REQUEST = enum.auto()
    PREFIX_CACHING = enum.auto()
    CHUNKED_PREFILL = enum.auto()
    DRAFTER = enum.auto()
    WINDOW = enum.auto()
    PROMPT_LOGPROBS = enum.auto()
    MATCH_UNIT = enum.auto()  # of less than a block
    INTERRUPTION = enum.auto()
    FEATURE = enum.auto()  # which an engine argument turns on
    ROOM = enum.auto()  # in a step or a block


class MisfitError(NotRunError):
    """The workload cannot be made to fit. `length` is the max_model_len that it needs, if it lacks that."""

    def __init__(self, lack: Lack, needed: str, length: int = 0) -> None:
        super().__init__(f"it needs {needed}")
        self.lack, self.length = lack, length


class WorkloadBuilder:
    """Collects requests with seeded random prompts, and refuses any that the engine has no room for."""

    def __init__(self, name: str, sizes: Sizes, seed: int, is_frugal: bool = False) -> None:
        self.name, self.sizes = name, sizes
        self.is_frugal = is_frugal  # a workload that has a smaller form takes that
        self.random = random.Random(f"{name} {seed}")
        self.requests: list[Request] = []
        self.events: list[str] = []
        self.reset_before: list[int] = []
        self.sleep_before: dict[int, int] = {}
        self.reload_before: dict[int, int] = {}
        self.interruptions: dict[int, tuple[Interruption, int]] = {}
        self.pool_blocks: int | None = None
        self.expects_no_eviction = False
        # Any two prompts differ in their first token, so that no prefix is shared by chance.
        self._openers = self.random.sample(range(FIRST_ORDINARY_TOKEN, sizes.vocabulary), 256)

    def tokens(self, count: int) -> list[int]:
        self._openers.append(self._openers.pop(0))
        rest = self.random.choices(range(FIRST_ORDINARY_TOKEN, self.sizes.vocabulary), k=max(count - 1, 0))
        return [self._openers[-1], *rest][:count]

    def runs(self, count: int) -> list[int]:
        """A prompt in which each part sounds different. Random tokens average out, and hide a lost part."""
        kinds = self.tokens(min(count, _RUNS))
        prompt = [kinds[position * len(kinds) // count] for position in range(count)]
        prompt[1::4] = self.tokens(count)[1::4]  # or a token could be read in its neighbour's place
        return prompt

    def other_than(self, token: int) -> int:
        return next(each for each in self._openers if each != token)

    def add(self, name: str, prompt: list[int], max_tokens: int = 2, **fields: Any) -> None:
        self.needs_length(len(prompt) + max_tokens)
        self.requests.append(Request(name=name, prompt=prompt, max_tokens=max_tokens, **fields))

    def blocks_to_finish(self, length: int) -> int:
        """The most that a request of this length holds, with slots for its drafts and the drafter's next."""
        return self.sizes.blocks_for(min(length + 2 * self.sizes.drafts, self.sizes.max_model_len))

    def needs(self, holds: object, lack: Lack, what: str) -> None:
        if not holds:
            raise MisfitError(lack, what)

    def needs_feature(self, name: str, argument: str) -> None:
        self.needs(name in self.sizes.features, Lack.FEATURE, f"the engine argument {argument}")

    def needs_length(self, length: int) -> None:
        if length > self.sizes.max_model_len:
            raise MisfitError(Lack.LENGTH, f"a length of {length}", length)

    def needs_blocks(self, blocks: int) -> None:
        self.needs(blocks <= self.sizes.usable_blocks, Lack.POOL, f"a pool of {blocks} blocks")

    def needs_blocks_to_keep_all(self, blocks: int) -> None:
        """For hits on blocks that lie free while others are handed out."""
        self.needs_blocks(blocks)
        self.expects_no_eviction = True

    def needs_two_requests(self) -> None:
        self.needs(self.sizes.max_num_seqs >= 2, Lack.SECOND_REQUEST, "two requests at once")
        step_tokens = 2 * (self.sizes.drafts + 2)
        self.needs(self.sizes.step_tokens >= step_tokens, Lack.ROOM, f"steps of {step_tokens} tokens")

    def limit_pool(self, blocks: int) -> None:
        """The rest are held back, so a pool of any size is soon full."""
        self.needs_blocks(blocks)
        self.pool_blocks = blocks

    def finish(self) -> Workload:
        return Workload(
            self.name,
            self.requests,
            self.events,
            self.reset_before,
            self.pool_blocks,
            self.sleep_before,
            self.reload_before,
            self.interruptions,
            self.expects_no_eviction,
        )
