"""Whether a checkout has changed a function that the virtual GPU replaces."""

import pytest

from pytest_kvguard.checkout import replaced

RELEASED = """
if has_kernel:
    @cache
    def attend(table, lengths):
        check(table)
        kernel(table, lengths)

class Experts:
    def apply(self): return 1
    def other(self): return 2

decode = lazy("flashinfer", "decode")
_impl: Callable | None = None
from kernels import merge, plan as schedule, unrelated
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("kernel(table, lengths)", "kernel(lengths, table)", ["attend"]),
        ("        kernel(table, lengths)\n", "", ["attend"]),
        ("    @cache\n", "", ["attend"]),
        ("return 1", "return 0", ["Experts.apply"]),
        ('"decode")', '"prefill")', ["decode"]),
        ("None = None", "None = print", ["_impl"]),
        ("from kernels", "from others", ["merge", "schedule"]),
        ("plan as", "replan as", ["schedule"]),
        ("unrelated", "unrelated, more", []),
        ("return 2", "return 0", []),
        ("check(table)", "check( table )  # first", []),
    ],
)
def test_only_a_change_to_its_own_code_counts(tmp_path, old, new, changed):
    ours, theirs = tmp_path / "ours.py", tmp_path / "theirs.py"
    ours.write_text(RELEASED.replace(old, new))
    theirs.write_text(RELEASED)
    paths = ("attend", "Experts.apply", "decode", "_impl", "merge", "schedule")
    assert [path for path in paths if replaced.differs(ours, theirs, path)] == changed
    assert replaced.differs(ours, tmp_path / "absent.py", "attend")
