"""The trials of a block hasher, on a plain one and on that with one mistake."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.inside.probe.hash_trials import Trials

CONTENT, STEPS = "hash-follows-content", "hash-ignores-steps"


def hasher(block, lookahead=0, mistake=None):
    def hashes(sample, prompt_length):
        tokens, chain = sample.tokens, []
        for start in range(0, sample.length - lookahead - block + 1, block):
            end = start + block + lookahead
            seen_to = {"late-image": end - 1, "early-image": end + 1}.get(mistake, end)
            images = [
                (each.name, mistake != "no-place" and each.start - start)
                for each in sample.images
                if each.start < seen_to and each.end > start
            ]
            if mistake == "one-image":
                images = images[:1]
            elif mistake == "no-image-in-decode" and end > prompt_length:
                images = []
            own = tuple(tokens[start : end - lookahead if mistake == "no-lookahead" else end])
            parent = chain[-1] if chain and mistake != "no-parent" else None
            salt = {"no-salt": None, "any-salt": bool(sample.salt)}.get(mistake, sample.salt)
            chain.append(hash((parent, own, tuple(images), salt)))
        return chain[:-1] if mistake == "salt-loses-one" and sample.salt else chain

    return hashes


@given(block=st.integers(1, 40), lookahead=st.integers(0, 3))
def test_a_right_hasher_passes_and_its_sizes_are_found(block, lookahead):
    trials = Trials(hasher(block, lookahead))
    assert (trials.block, trials.lookahead, trials.lapses()) == (block, lookahead, [])
    assert trials.count > 10


@pytest.mark.parametrize(
    ("mistake", "rule", "words"),
    [
        ("late-image", CONTENT, "gives a wrong hit"),
        ("early-image", CONTENT, "loses its hash"),
        ("one-image", CONTENT, "another image at 1, with images at 0-0 and 1-1"),
        ("no-lookahead", CONTENT, "another token at 16, block 0"),
        ("no-parent", CONTENT, "another token at 0, block 1"),
        ("no-salt", CONTENT, "a cache salt"),
        ("any-salt", CONTENT, "another cache salt"),
        ("no-place", CONTENT, "moving the image"),
        ("salt-loses-one", CONTENT, "get 5 hashes, and 4"),
        ("no-image-in-decode", STEPS, "a next turn misses them"),
    ],
)
def test_each_mistake_is_named(mistake, rule, words):
    (lapse,) = Trials(hasher(16, 1, mistake)).lapses()
    assert (lapse.rule, words in lapse.message) == (rule, True), lapse.message


@pytest.mark.parametrize(
    ("block", "lookahead", "rules"), [(16, 1, []), (16, 0, [CONTENT]), (8, 1, [CONTENT])]
)
def test_the_hasher_must_have_the_pools_sizes(block, lookahead, rules):
    pool = SimpleNamespace(hash_block_size=16, num_hash_lookahead_tokens=1)
    assert [each.rule for each in Trials(hasher(block, lookahead)).disagreements(pool)] == rules


def test_a_hasher_that_gives_nothing_does_not_pass():
    with pytest.raises(SetupError, match="fewer than 1 hashes"):
        Trials(lambda _sample, _prompt_length: [])
