"""The examples in docs/extending.md, each added to a copy of kvguard as one file and one line."""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"```python\n# (pytest_kvguard/\S+\.py)\n(.*?)```", re.DOTALL)
TABLE = re.compile(r"^((?:_MODULES|CHECKS) = \(\n.*?)^\)", re.DOTALL | re.MULTILINE)
TESTS = """
import pytest
from pytest_kvguard import kinds

def test_the_kind_is_known():
    assert kinds.of_class("AcmeTwoChunkManager").first_read(70, 32) == 32
"""
SUITE = """
tests = ["test_kind.py"]
[[matrix]]
model = "tiny-mha"
hashing = "sha256_cbor"
length = "reduced:300"
block_size = 16
checks = ["geometry", "ledger", "logprobs", "repeatable"]
workloads = "prefix-hits"
"""


def test_each_example_takes_one_file_and_one_line(kvguard, pytester):
    for folder in ("pytest_kvguard", "suites"):  # pytester puts its folder first on PYTHONPATH
        shutil.copytree(ROOT / folder, pytester.path / folder)
    examples = EXAMPLE.findall((ROOT / "docs/extending.md").read_text())
    assert [Path(name).parent.name for name, _ in examples] == ["axes", "checks", "kinds", "families"]
    for name, source in examples:
        path = pytester.path / name
        path.write_text(source)
        table = path.with_name("__init__.py")
        text, count = TABLE.subn(rf'\1    "{path.stem}",\n)', table.read_text())
        assert count == 1
        table.write_text(text)

    pytester.makepyfile(test_kind=TESTS)
    ran = kvguard(f"--kvguard-suite={pytester.makefile('.toml', SUITE)}")
    ran.result.assert_outcomes(passed=5)
    case = ran.cases["h100-tiny-mha-auto-bs16-reduced300-sha256_cbor"]
    assert {"axis:hashing", "check:repeatable", "feature:prefix-caching"} <= set(case["coverage"]["examined"])
