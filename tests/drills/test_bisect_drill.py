"""From a red checkout to its guilty commit, on real engines."""

import time

import checkouts
import pytest

POOL = "vllm/v1/core/block_pool.py"
EVICTION = "    def _maybe_evict_cached_block(self, block: KVCacheBlock) -> bool:\n"
GUILTY, UNIMPORTABLE = 19, 15  # git tries the middle commit first


def test_bisect_names_the_commit_that_broke_the_cache(kvguard, command, pytester, monkeypatch, vllm_source):
    fork = checkouts.whole(pytester.path / "fork", vllm_source)
    assert not list(fork.root.rglob("*.so"))
    commits = [fork.git("rev-parse", "HEAD")]
    for number in range(1, 30):
        fork.write(POOL, f"{(fork.root / POOL).read_text()}# {number}\n")
        if number == GUILTY:
            fork.replace(POOL, EVICTION, f"{EVICTION}        return block.reset_hash()\n")
        elif number == UNIMPORTABLE - 1:
            fork.write(POOL, f"import not_yet_written\n{(fork.root / POOL).read_text()}")
        elif number == UNIMPORTABLE + 1:
            fork.replace(POOL, "import not_yet_written\n", "")
        commits.append(fork.commit(f"Change {number}"))
    before = fork.state()

    monkeypatch.chdir(fork.root)
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:cacheprovider")
    assert kvguard("--kvguard-suite=smoke").status == pytest.ExitCode.USAGE_ERROR
    ran = kvguard("--kvguard-suite=smoke", "--kvguard-vllm=.", "-x")
    assert (ran.status, ran.report["cases"][-1]["outcome"]) == (1, "failed"), ran.text
    assert ran.report["environment"]["vllm_commit"] == commits[-1]

    started = time.monotonic()
    done = command("bisect", commits[0], "HEAD", folder=fork.root)
    seconds = time.monotonic() - started
    print(f"{done.stdout}\nIt took {seconds:.0f} s.")
    assert done.returncode == 0
    assert f"{commits[GUILTY]} is the first bad commit" in done.stdout
    assert "\nskip  " in done.stdout
    assert seconds < 300
    assert fork.state() == before
