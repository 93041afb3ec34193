"""Git checkouts of vLLM: a whole one with no compiled files, and a bare outline for fake engines."""

import hashlib
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pytest_kvguard.support import installation

_OUTLINE = ("__init__.py", "v1/__init__.py", "v1/worker/gpu/model_runner.py")


@dataclass
class Checkout:
    root: Path

    def git(self, *arguments):
        author = ["-c", "user.name=kvguard", "-c", "user.email=kvguard@example.invalid"]
        command = ["git", "-C", self.root, *author, "-c", "gc.auto=0", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def replace(self, name, old, new):
        text = (self.root / name).read_text()
        assert text.count(old) == 1, f"{name} has {old!r} {text.count(old)} times"
        self.write(name, text.replace(old, new))

    def commit(self, title):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", title)
        return self.git("rev-parse", "HEAD")

    def state(self):
        """All that its user would see, ignored files included."""
        files = {
            str(path.relative_to(self.root)): hashlib.sha256(path.read_bytes()).hexdigest()
            for path in self.root.rglob("*")
            if path.is_file() and ".git" not in path.parts
        }
        questions = (["status", "--porcelain", "--branch"], ["worktree", "list"], ["show-ref", "--head"])
        return files, [self.git(*question) for question in questions], list(self.root.glob(".git/BISECT*"))


def outline(root):
    checkout = Checkout(root)
    for name in _OUTLINE:
        checkout.write(f"vllm/{name}", "")
    return _started(checkout)


def whole(root, source=None):
    """Of the Python in that source archive's folder, or else in the installed wheel."""
    package = source / "vllm" if source else installation.vllm_folder()
    built = shutil.ignore_patterns("*.so", "*.so.*", "__pycache__", "vllm-rs")
    shutil.copytree(package, root / "vllm", ignore=built)
    (root / "vllm/_version.py").unlink(missing_ok=True)
    return _started(Checkout(root))


def _started(checkout):
    checkout.git("init", "--quiet", "--initial-branch=main")
    checkout.commit("Start")
    return checkout
