"""Tries an engine's block hasher on made-up requests, with a token or an image at each edge of a block."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.support.patching import need, unrecognised

_FOLLOWS_CONTENT, _IGNORES_STEPS = "hash-follows-content", "hash-ignores-steps"
_TOKEN, _BLOCKS, _LONGEST = 5, 5, 1 << 17


@dataclass(frozen=True)
class Image:
    name: str
    start: int
    end: int


@dataclass(frozen=True)
class Sample:
    """All its tokens are alike, as an image's are, so only its other keys can tell two apart."""

    length: int
    images: tuple[Image, ...] = ()
    odd_token: int | None = None  # the position of one that differs
    salt: str | None = None

    @property
    def tokens(self) -> list[int]:
        return [_TOKEN + (position == self.odd_token) for position in range(self.length)]


# A sample's hashes, where so many of its tokens are its prompt and the rest are appended one by one.
Hasher = Callable[[Sample, int], list[Any]]


def hasher_of(core: Any) -> Hasher | None:
    """None for an engine that hashes no blocks."""
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request

    if (block_hasher := need(core, "request_block_hasher")) is None:
        return None

    def feature(image: Image) -> Any:
        place = PlaceholderRange(offset=image.start, length=image.end - image.start)
        return MultiModalFeatureSpec(data=None, modality="image", identifier=image.name, mm_position=place)

    def hashes(sample: Sample, prompt_length: int) -> list[Any]:
        tokens = sample.tokens
        request = Request(
            request_id="kvguard",
            prompt_token_ids=tokens[:prompt_length],
            sampling_params=SamplingParams(max_tokens=sample.length),
            pooling_params=None,
            mm_features=[feature(image) for image in sample.images],
            cache_salt=sample.salt,
            block_hasher=block_hasher,
        )
        for token in tokens[prompt_length:]:
            request.append_output_token_ids(token)
        return list(request.block_hashes)

    return hashes


class Trials:
    def __init__(self, hasher: Hasher) -> None:
        self._hasher = hasher
        first, second = self._least_length(1), self._least_length(2)
        self.block = second - first
        self.lookahead = first - self.block  # a drafter's keys depend on the tokens after their block
        self._plain = Sample(_BLOCKS * self.block + self.lookahead)
        self.count = 0

    def lapses(self) -> list[Lapse]:
        """The first of each rule."""
        first: dict[str, Lapse] = {}
        for lapse in self._all_lapses():
            first.setdefault(lapse.rule, lapse)
        return list(first.values())

    def disagreements(self, pool: Any) -> list[Lapse]:
        """Its sizes were learnt from the hasher, so only the pool can say that they are wrong."""
        block = getattr(pool, "hash_block_size", self.block)
        lookahead = getattr(pool, "num_hash_lookahead_tokens", self.lookahead)
        if (block, lookahead) == (self.block, self.lookahead):
            return []
        return [Lapse(_FOLLOWS_CONTENT, f"{self._sizes()} The pool counts on {block} and {lookahead}.")]

    def _all_lapses(self) -> Iterator[Lapse]:
        plain, edges = self._plain, self._edges()
        salted = dataclasses.replace(plain, salt="salt")
        yield from self._compare(plain, salted, 0, "a cache salt")
        yield from self._compare(salted, dataclasses.replace(plain, salt="other"), 0, "another cache salt")
        for position in edges:
            other = dataclasses.replace(plain, odd_token=position)
            yield from self._compare(plain, other, position, f"another token at {position}")
        for start, end in itertools.combinations(edges, 2):
            image, follower = Image("first", start, end), Image("second", end, end + 1)
            yield from self._try_images((image,))
            yield from self._try_images((image, follower))
            here, later = (
                dataclasses.replace(plain, images=(Image("first", start + shift, end + shift),))
                for shift in (0, 1)
            )
            yield from self._compare(here, later, start, f"moving the image at {start}-{end - 1} on by one")

    def _try_images(self, images: tuple[Image, ...]) -> Iterator[Lapse]:
        sample = dataclasses.replace(self._plain, images=images)
        places = " and ".join(f"{image.start}-{image.end - 1}" for image in images)
        for index, image in enumerate(images):
            others = (*images[:index], dataclasses.replace(image, name="other"), *images[index + 1 :])
            change = f"another image at {image.start}, with images at {places}"
            yield from self._compare(sample, dataclasses.replace(sample, images=others), image.start, change)
        self.count += 1
        prompt = images[-1].end
        if self._hasher(sample, prompt) != self._whole(sample):
            yield Lapse(
                _IGNORES_STEPS,
                f"With images at {places}, a prompt of {prompt} tokens and its outputs get other hashes than "
                f"the same tokens do as one prompt, so a next turn misses them. {self._sizes()}",
            )

    def _compare(self, sample: Sample, other: Sample, position: int, change: str) -> Iterator[Lapse]:
        """The two are the same before that position."""
        self.count += 1
        ours, theirs = self._whole(sample), self._whole(other)
        if len(ours) != _BLOCKS or len(theirs) != _BLOCKS:
            what = f"{sample.length} tokens get {len(ours)} hashes, and {len(theirs)} with {change}."
            yield Lapse(_FOLLOWS_CONTENT, f"{what} {self._sizes()}")
            return
        for index in range(_BLOCKS):
            must_differ = position < (index + 1) * self.block + self.lookahead
            if must_differ != (ours[index] != theirs[index]):
                what = "keeps its hash, and so gives a wrong hit" if must_differ else "loses its hash"
                yield Lapse(_FOLLOWS_CONTENT, f"After {change}, block {index} {what}. {self._sizes()}")
                return

    def _edges(self) -> list[int]:
        around = {-1, 0, 1, self.lookahead - 1, self.lookahead, self.lookahead + 1}
        edges = {block * self.block + offset for block in range(3) for offset in around}
        return sorted(each for each in edges if 0 <= each < self._plain.length - 1)

    def _least_length(self, hashes: int) -> int:
        lengths = (1 << power for power in range(_LONGEST.bit_length()))
        enough = next((each for each in lengths if len(self._whole(Sample(each))) >= hashes), None)
        if enough is None:
            raise unrecognised(f"a prompt of {_LONGEST} tokens gets fewer than {hashes} hashes")
        return bisect.bisect_left(range(enough), hashes, 1, key=lambda each: len(self._whole(Sample(each))))

    def _whole(self, sample: Sample) -> list[Any]:
        return self._hasher(sample, sample.length)

    def _sizes(self) -> str:
        return f"A hash covers {self.block} tokens, and looks at {self.lookahead} more."
