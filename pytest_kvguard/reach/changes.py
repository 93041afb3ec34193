"""What a checkout of vLLM has changed since it parted from a commit, uncommitted work included."""

import difflib
import os
from dataclasses import dataclass
from pathlib import Path

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.reach.statements import first_lines
from pytest_kvguard.support import git


@dataclass(frozen=True)
class Changes:
    statements: dict[Path, set[int]]  # of the package's Python files, by their first lines
    other_files: list[str]  # from the checkout's root: deleted, outside the package, or not Python

    @property
    def has_untraceable_code(self) -> bool:
        """Whether a changed file of the product cannot be traced."""
        return any(name.startswith(("csrc/", "cmake/", "vllm/")) for name in self.other_files)


def since(ref: str, vllm: Path) -> Changes:
    if not git.answer(vllm, "ls-files", "__init__.py"):
        raise SetupError(f"--diff needs a git checkout of vLLM, and git does not track {vllm}.")
    root = Path(git.text(vllm, "rev-parse", "--show-toplevel"))
    base = git.text(root, "merge-base", "--end-of-options", ref, "HEAD")
    listed = git.output(root, "diff", "--name-only", "--no-renames", "-z", base)
    listed += git.output(root, "ls-files", "--others", "--exclude-standard", "-z", "--", str(vllm))
    changes = Changes({}, [])
    for name in sorted(os.fsdecode(listed).split("\0")[:-1]):
        file = root / name
        if file.suffix == ".py" and file.is_relative_to(vllm) and file.is_file():
            was_there = git.answer(root, "ls-tree", base, "--", name)
            before = git.output(root, "show", f"{base}:{name}") if was_there else b""
            try:
                changes.statements[file] = changed_statements(before, file.read_bytes())
            except SyntaxError as error:
                raise SetupError(
                    f"{file} is not valid Python: {error.msg}, at line {error.lineno}."
                ) from None
        else:
            changes.other_files.append(name)
    return changes


def changed_statements(before: bytes, after: bytes) -> set[int]:
    """Where code was only removed, the statements on both sides of the gap stand for it."""
    starts, old, new = first_lines(after), before.splitlines(), after.splitlines()
    changed = set()
    for kind, old_start, old_end, start, end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if kind == "equal":
            continue
        added = {
            starts[line] for line in range(start + 1, end + 1) if line in starts and _is_code(new[line - 1])
        }
        changed |= added
        if not added and any(map(_is_code, old[old_start:old_end])):
            changed |= _around_gap(start, starts)
    return changed


def _is_code(line: bytes) -> bool:
    return line.lstrip()[:1] not in (b"", b"#")


def _around_gap(last_before: int, starts: dict[int, int]) -> set[int]:
    earlier = max((line for line in starts if line <= last_before), default=None)
    later = min((line for line in starts if line > last_before), default=None)
    return {starts[line] for line in (earlier, later) if line}
