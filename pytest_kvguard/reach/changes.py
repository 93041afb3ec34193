"""What a checkout of vLLM has changed since it parted from a commit, uncommitted work included."""

import difflib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.reach.statements import first_lines


@dataclass(frozen=True)
class Changes:
    statements: dict[Path, set[int]]  # of the package's Python files, by their first lines
    other_files: list[str]  # from the checkout's root: deleted, outside the package, or not Python

    @property
    def touch_kernels(self) -> bool:
        """Or anything else of the product that cannot be traced."""
        return any(name.startswith(("csrc/", "cmake/", "vllm/")) for name in self.other_files)


def since(ref: str, vllm: Path) -> Changes:
    if not _git(vllm, "ls-files", "__init__.py", must_work=False):
        raise SetupError(f"--diff needs a git checkout of vLLM, and git does not track {vllm}.")
    root = Path(os.fsdecode(_git(vllm, "rev-parse", "--show-toplevel").rstrip(b"\n")))
    base = _git(root, "merge-base", "--end-of-options", ref, "HEAD").decode().strip()
    listed = _git(root, "diff", "--name-only", "--no-renames", "-z", base)
    listed += _git(root, "ls-files", "--others", "--exclude-standard", "-z", "--", str(vllm))
    changes = Changes({}, [])
    for name in sorted(os.fsdecode(listed).split("\0")[:-1]):
        file = root / name
        if file.suffix == ".py" and file.is_relative_to(vllm) and file.is_file():
            before = _git(root, "show", f"{base}:{name}", must_work=False)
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


def _git(folder: Path, *arguments: str, must_work: bool = True) -> bytes:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    except OSError as error:
        raise SetupError(f"--diff needs git: {error.strerror}.") from None
    if done.returncode and must_work:
        reason = done.stderr.decode(errors="replace").strip() or "the two commits have no common ancestor"
        raise SetupError(f"git {arguments[0]} failed: {reason}")
    return done.stdout
