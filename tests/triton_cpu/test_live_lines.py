"""Which of a kernel's lines count as reached."""

import linecache

import pytest
import torch
import triton
import triton.language as tl

from pytest_kvguard.support import tracing

pytestmark = pytest.mark.usefixtures("compiled")


@triton.jit
def doubled(value, SKIP: tl.constexpr):
    if SKIP:
        return value
    in_the_helper = value * 2
    return in_the_helper + 1


@triton.jit
def leaves_early(out, count, SKIP: tl.constexpr, LEAVE: tl.constexpr):
    if tl.program_id(0) >= count:
        return
    else:  # noqa: RET505
        in_the_other_branch = count + 1
        tl.store(out, in_the_other_branch)
    after_the_helper = doubled(count, SKIP)
    tl.store(out, after_the_helper)
    if LEAVE:
        return
    at_the_end = count + 3
    tl.store(out, at_the_end)


@pytest.mark.parametrize(
    ("skip", "leave", "also"),
    [
        (False, False, {"in_the_helper", "at_the_end"}),
        (True, False, {"at_the_end"}),
        (False, True, {"in_the_helper"}),
    ],
)
def test_only_a_return_that_constants_choose_hides_what_follows(monkeypatch, skip, leave, also):
    noted = {}
    monkeypatch.setattr(tracing, "note", noted.update)
    leaves_early[(1,)](torch.zeros(1, dtype=torch.int32), 5, skip, leave)
    lines = [linecache.getline(__file__, number) for number in noted[__file__]]
    assigned = {line.split()[0] for line in lines if " = " in line}
    assert assigned == {"in_the_other_branch", "after_the_helper", *also}
