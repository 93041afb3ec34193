"""What a report says of the vLLM that was checked."""

import re
from pathlib import Path
from typing import Any

from pytest_kvguard.support import git, installation

_COMPILED_FROM = ("csrc", "cmake", "CMakeLists.txt")
_FILES_NAMED = 3


def describe() -> dict[str, Any]:
    if not installation.has_vllm():
        return {}
    source = installation.vllm_source()
    if not _is_tracked(source):
        is_built_whole = (source / "_version.py").is_file()
        return {"vllm_path": str(source), "vllm_commit": _built_from() if is_built_whole else None}
    return {
        "vllm_path": str(source),
        "vllm_commit": git.answer(source, "rev-parse", "HEAD") or None,
        "vllm_uncommitted": bool(git.answer(source, "status", "--porcelain", "--", ".")),
    }


def warnings() -> list[str]:
    """It is known only where git has the commit, or the tag, that the compiled files were built from."""
    if not installation.has_vllm() or not _is_tracked(source := installation.vllm_source()):
        return []
    if installation.built_folder() == source:  # built in place, and perhaps again since
        return []
    root, names = source.parent, filter(None, [_built_from(), f"v{installation.vllm_release()}"])
    commits = (git.answer(root, "rev-parse", "--verify", "--quiet", f"{name}^{{commit}}") for name in names)
    if not (built := next(filter(None, commits), None)):
        return []
    committed = git.answer(root, "diff", "--name-only", built, "HEAD", "--", *_COMPILED_FROM).splitlines()
    status = git.answer(root, "status", "--porcelain", "--", *_COMPILED_FROM).splitlines()
    if not (changed := sorted({*committed, *(line[3:] for line in status)})):
        return []
    more = ", and more" if changed[_FILES_NAMED:] else ""
    return [
        f"The checkout's C++ differs from that of {built[:9]}, which the installed vLLM was built from, and "
        f"was not checked: {', '.join(changed[:_FILES_NAMED])}{more}."
    ]


def _is_tracked(package: Path) -> bool:
    """An environment may lie inside some other repository."""
    return bool(git.answer(package, "ls-files", "__init__.py"))


def _version_file() -> Path:
    return installation.vllm_folder() / "_version.py"


def _built_from() -> str | None:
    text = _version_file().read_text(encoding="utf-8") if _version_file().is_file() else ""
    commit = re.search(r"['\"+]g([0-9a-f]{7,40})\b", text)
    return commit[1] if commit else None
