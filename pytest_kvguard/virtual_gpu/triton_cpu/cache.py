"""The folder in which builds last from run to run. Any number of processes may share it."""

import hashlib
import os
import stat
import uuid
from pathlib import Path

from pytest_kvguard.domain.errors import KernelBuildError
from pytest_kvguard.support import installation

_SEAL_BYTES = hashlib.sha256().digest_size


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def path(name: str) -> Path:
    """Code is loaded from this folder, so nobody else may be able to write there."""
    folder = installation.kernel_cache_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        raise _unwritable(folder, error) from None
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise KernelBuildError(
            f"Other users can write to {folder}, from which kernels are loaded. Remove it, or point "
            "KVGUARD_CACHE at a folder of your own."
        )
    return folder / name


def read(name: str) -> bytes | None:
    """None if the entry is missing or damaged. Loading a damaged library could crash the engine."""
    try:
        sealed = path(name).read_bytes()
    except OSError:
        return None
    content = sealed[:-_SEAL_BYTES]
    return content if sealed[-_SEAL_BYTES:] == _seal(name, content) else None


def write(name: str, content: bytes) -> None:
    """By rename, so a reader sees a whole entry or none. The loader ignores a seal after a library."""
    target = path(name)
    partial = target.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        try:
            partial.write_bytes(content + _seal(name, content))
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(target, error) from None


def _seal(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _unwritable(place: Path, error: OSError) -> KernelBuildError:
    return KernelBuildError(
        f"Cannot write {place}: {error.strerror}. Point KVGUARD_CACHE at a writable folder that has room."
    )
