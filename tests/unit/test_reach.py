"""`kvguard reach`, as far as it needs no engine."""

import subprocess

import pytest
from coverage import CoverageData
from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.reach import areas, changes, measured
from pytest_kvguard.reach.statements import first_lines
from pytest_kvguard.reach.summary import Share, Summary
from pytest_kvguard.tools import cli

POOL = b"""\
def free(blocks):
    # Newest first.
    for block in reversed(
        blocks
    ):
        block.count -= 1
        if block.count < 0:
            raise ValueError(
                block
            )
    return blocks
"""


def git(root, *arguments):
    identity = ["-c", "user.name=kvguard", "-c", "user.email=kvguard@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=root, check=True, capture_output=True)


@pytest.fixture
def vllm(tmp_path):
    """The package of a small checkout."""
    package = tmp_path / "a fork/vllm"
    (package / "v1/core").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "v1/core/block_pool.py").write_bytes(POOL)
    (package.parent / "cache.cu").write_text("int one;\n")
    git(package.parent, "init", "--initial-branch=main")
    git(package.parent, "add", ".")
    git(package.parent, "commit", "-m", "Start")
    return package


def measure(tmp_path, vllm, lines_by_case):
    """As if on a machine that has vLLM in another folder."""
    parts = []
    for case, lines in lines_by_case.items():
        part = CoverageData(tmp_path / f"part-{case}")
        part.set_context(case)
        part.add_lines({"/elsewhere/vllm/v1/core/block_pool.py": lines})
        parts.append(tmp_path / f"part-{case}")
    measured.combine(parts, tmp_path / "data", vllm)
    return measured.Measured(tmp_path / "data")


def test_a_line_belongs_to_its_own_statement_and_not_to_the_block_around_it():
    assert first_lines(POOL) == {1: 1, 3: 3, 4: 3, 5: 3, 6: 6, 7: 7, 8: 8, 9: 8, 10: 8, 11: 11}


@pytest.mark.parametrize(
    ("old", "new", "statements"),
    [
        (b"-= 1", b"-= 2", {6}),
        (b"        blocks\n", b"        blocks[1:]\n", {3}),
        (b"        block.count -= 1\n", b"", {3, 6}),
        (b"        block.count -= 1\n", b"        # block.count -= 1\n", {3, 7}),
        (b"Newest", b"Oldest", set()),
        (b"    return", b"\n    return", set()),
        (b"\n", b"\r\n", set()),
    ],
)
def test_a_change_counts_for_its_statement_and_a_removal_for_its_neighbours(old, new, statements):
    assert changes.changed_statements(POOL, POOL.replace(old, new)) == statements


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=12), st.lists(st.integers(0, 5), min_size=1, max_size=12)
)
def test_no_change_of_code_goes_unnamed(before, after):
    old, new = (b"".join(b"step(%d)\n" % each for each in calls) for calls in (before, after))
    assert bool(changes.changed_statements(old, new)) == (before != after)


def test_a_diff_holds_commits_uncommitted_work_and_new_files_but_not_what_the_base_gained(vllm):
    root = vllm.parent
    git(root, "switch", "-c", "fix")
    (root / "cache.cu").write_text("int two;\n")
    git(root, "commit", "-am", "Change a kernel")
    git(root, "switch", "main")
    (vllm / "__init__.py").write_text("version = 2\n")
    git(root, "commit", "-am", "Release")
    git(root, "switch", "fix")
    (vllm / "v1/core/block_pool.py").write_bytes(POOL.replace(b"< 0", b"<= 0"))
    (vllm / "né w.py").write_bytes("\ufeffsize = 16\r\n".encode())

    found = changes.since("main", vllm)
    assert found.statements == {vllm / "v1/core/block_pool.py": {7}, vllm / "né w.py": {1}}
    assert found.other_files == ["cache.cu"]


@pytest.mark.parametrize("ref", ["no-such-branch", "--all", ""])
def test_a_ref_that_git_does_not_know_is_refused(vllm, ref):
    with pytest.raises(SetupError, match="git merge-base failed"):
        changes.since(ref, vllm)


def test_a_wheel_inside_another_repository_is_no_checkout(vllm):
    installed = vllm.parent / ".venv/vllm"
    installed.mkdir(parents=True)
    (installed / "__init__.py").touch()
    with pytest.raises(SetupError, match="git does not track"):
        changes.since("main", installed)


def test_files_that_nothing_imports_count_and_only_other_makers_stand_apart(tmp_path, vllm):
    backends = vllm / "v1/attention/backends"
    backends.mkdir(parents=True)
    (backends / "brand_new.py").write_text("a = 1\nb = 2\n")
    (backends / "rocm_attn.py").write_text("a = 1\n")
    lines = measure(tmp_path, vllm, {"a": [1, 3, 4], "b": [3, 6, 7, 11]})
    summary = Summary(lines, areas.files_by_area(vllm), vllm)

    assert summary.total == Share(executed=5, statements=8)
    assert "| Other makers' attention, apart | 1 | 0 | 0.0% |" in summary.by_area()
    assert "| `vllm/v1/core/block_pool.py` | 6 | 5 | 83.3% | 8 |" in summary.by_file()
    assert "| `vllm/v1/attention/backends/brand_new.py` | 2 | 0 | 0.0% | 1-2 |" in summary.by_file()
    by_statement = lines.contexts_by_statement(vllm / "v1/core/block_pool.py")
    assert (by_statement[1], by_statement[3], by_statement[6]) == ({"a"}, {"a", "b"}, {"b"})


def test_changed_lines_that_no_case_ran_are_named(tmp_path, vllm):
    edited = POOL.replace(b"-= 1", b"-= 2").replace(b"ValueError", b"KeyError")
    (vllm / "v1/core/block_pool.py").write_bytes(edited)
    (vllm.parent / "cache.cu").unlink()
    summary = Summary(measure(tmp_path, vllm, {"a": [1, 3, 6, 7, 11]}), areas.files_by_area(vllm), vllm)
    share, text = summary.of_changes(changes.since("HEAD", vllm))

    assert share == Share(executed=1, statements=2)
    assert {"- `vllm/v1/core/block_pool.py`: 8", "- `cache.cu`"} <= set(text)


def test_a_share_is_never_rounded_up():
    assert Share(executed=9_999, statements=10_000).percent == 99.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name either a suite"),
        (["smoke", "--from", "earlier"], "Name either a suite"),
        (["-n", "2", "--from", "earlier"], "Name either a suite"),
        (["--from", "earlier"], "earlier has no .coverage"),
        (["smoke", "--diff", "main"], "git does not track"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["reach", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
