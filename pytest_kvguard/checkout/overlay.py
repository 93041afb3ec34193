"""A package made of links: to a checkout's files, and to those that only a build makes.

Python keeps its bytecode beside the links, so nothing is written into the checkout or the installed vLLM.
"""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.support import installation

_BUILT = ("*.so", "*.so.*", "_version.py", "vllm-rs", "grpc/*_pb2*.py")
_VENDORED = ("third_party", "vllm_flash_attn")  # a build fills their folders from other repositories


def all_folder() -> Path:
    return installation.cache_folder().absolute() / "checkouts"


def folder_for(package: Path, installed: Path) -> Path:
    return all_folder() / hashlib.sha256(os.fsencode(f"{package}\0{installed}")).hexdigest()[:12]


def make(package: Path, installed: Path) -> Path:
    """Gives the folder to import it from. One that an earlier run made is brought up to date."""
    folder, wanted = folder_for(package, installed), _sources(package, installed)
    links = folder / "vllm"
    try:
        links.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            for name in list(_files(links)):
                if (links / name).is_symlink() and (links / name).readlink() == wanted.get(name):
                    del wanted[name]
                else:
                    (links / name).unlink()
            for name, source in wanted.items():
                (links / name).parent.mkdir(parents=True, exist_ok=True)
                (links / name).symlink_to(source)
    except OSError as error:
        raise SetupError(
            f"Cannot write {folder}: {error.strerror}. Point KVGUARD_CACHE at a writable folder."
        ) from None
    return folder


def _sources(package: Path, installed: Path) -> dict[Path, Path]:
    """A module that the checkout has deleted must stay deleted."""
    own = {name: package / name for name in _files(package) if not _is_built(name)}
    with_code = {name.parent for name in own if name.suffix == ".py" and name.stem != "__init__"}

    def is_vendored(name: Path) -> bool:
        return name.parts[0] in _VENDORED and len(name.parts) > 2 and name.parent not in with_code

    built = {name: installed / name for name in _files(installed) if _is_built(name) or is_vendored(name)}
    return built | own


def _is_built(name: Path) -> bool:
    is_of_a_subpackage = name.name == "_version.py" and len(name.parts) > 1
    return any(map(name.match, _BUILT)) and not is_of_a_subpackage


def _files(package: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(package, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__"]
        inner = Path(parent).relative_to(package)
        yield from (inner / name for name in names)
