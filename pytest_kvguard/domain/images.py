"""How a prompt holds an image.

vLLM gives every position of every image one token id. In kvguard's prompts each has an id of its own, past
any vocabulary, so that two prompts are equal just as far as their keys are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_kvguard.domain.errors import SetupError

SEEDS = 1 << 16
IN_A_PROMPT = 2  # at most
_FIRST_ID, _IDS_PER_IMAGE = 1 << 24, 1 << 10


def is_of_image(token: int) -> bool:
    return token >= _FIRST_ID


def are_in(prompt: Sequence[int]) -> bool:
    return any(map(is_of_image, prompt))


@dataclass(frozen=True)
class ImageLayout:
    """Of one model, whose images all have one size."""

    width: int
    height: int
    sent: tuple[int, ...]  # what a client puts in the prompt
    expanded: tuple[int, ...]  # what the model's processor turns that into
    token: int  # the id there that the image's embeddings replace

    @property
    def lead(self) -> int:
        """How many tokens come before the first embedding."""
        return self.expanded.index(self.token)

    def tokens(self, seed: int) -> list[int]:
        """The part of a prompt that stands for the image with this seed."""
        first = _FIRST_ID + seed * _IDS_PER_IMAGE
        return [first + index if each == self.token else each for index, each in enumerate(self.expanded)]

    def seeds(self, prompt: Sequence[int]) -> list[int]:
        return [seed for _, seed in self._images(prompt)]

    def is_at_end(self, prompt: Sequence[int]) -> bool:
        return self.as_run(prompt[-len(self.expanded) :]) == list(self.expanded)

    def as_sent(self, prompt: Sequence[int]) -> list[int]:
        return self._replaced(prompt, self.sent)

    def text(self, prompt: Sequence[int]) -> list[int]:
        return self._replaced(prompt, ())

    def as_run(self, prompt: Sequence[int]) -> list[int]:
        return [self.token if is_of_image(token) else token for token in prompt]

    def with_other_images(self, prompt: Sequence[int]) -> list[int]:
        return [token + _IDS_PER_IMAGE if is_of_image(token) else token for token in prompt]

    def _replaced(self, prompt: Sequence[int], in_place_of_each: Sequence[int]) -> list[int]:
        tokens = list(prompt)
        for start, _ in reversed(list(self._images(prompt))):
            tokens[start : start + len(self.expanded)] = in_place_of_each
        return tokens

    def _images(self, prompt: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Where each starts, and its seed."""
        end = 0
        for position, token in enumerate(prompt):
            if position < end or not is_of_image(token):
                continue
            start, seed = position - self.lead, (token - _FIRST_ID) // _IDS_PER_IMAGE
            whole = self.tokens(seed)
            if start < end or list(prompt[start : start + len(whole)]) != whole:
                raise SetupError(f"A prompt holds only a part of an image, at position {position}.")
            end = start + len(whole)
            yield start, seed
