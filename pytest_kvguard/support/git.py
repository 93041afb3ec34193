"""Runs git."""

import os
import subprocess
from pathlib import Path

from pytest_kvguard.domain.errors import SetupError

# git sets these for its hooks, and they would lead to that repository in place of the folder's.
_OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")


def output(folder: Path, *arguments: str) -> bytes:
    environment = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY}
    command = [
        "git",
        "--no-optional-locks",
        "-c",
        f"core.hooksPath={os.devnull}",
        "-C",
        str(folder),
        *arguments,
    ]
    try:
        done = subprocess.run(command, env=environment | {"LC_ALL": "C"}, capture_output=True)
    except OSError as error:
        raise SetupError(f"This needs git: {error.strerror}.") from None
    if done.returncode:
        reason = os.fsdecode(done.stderr or done.stdout).strip() or "it found nothing"
        raise SetupError(f"git {arguments[0]} failed: {reason}")
    return done.stdout


def text(folder: Path, *arguments: str) -> str:
    return os.fsdecode(output(folder, *arguments)).rstrip("\n")


def answer(folder: Path, *arguments: str) -> str:
    """Empty if git has none, or is not there."""
    try:
        return text(folder, *arguments)
    except SetupError:
        return ""
