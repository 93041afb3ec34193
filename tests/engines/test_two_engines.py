"""Cases of two real engines: a prefiller and its decoder, and data-parallel replicas."""

CONNECTOR = """
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector


class Hasty(NixlConnector):
    def request_finished_all_groups(self, request, block_ids):
        _, parameters = super().request_finished_all_groups(request, block_ids)
        return False, parameters

    def get_transfer_results(self, *args, **kwargs):
        results = super().get_transfer_results(*args, **kwargs)
        results.finished_sending.clear()
        return results
"""
TESTS = """
import contextlib, os, signal
import psutil, pytest
from pytest_kvguard import Request, Workload

SMALL = dict(length="reduced:200", eager=True)
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
HASTY = {
    **NIXL,
    "kv_connector": "Hasty",
    "kv_connector_module_path": "hasty",
    "kv_connector_extra_config": {"num_threads": 0},
}


def pair(connector, **more):
    engine = {"kv_transfer_config": connector}
    return pytest.mark.kvguard(backend="FLASH_ATTN", engine=engine, **SMALL, **more)


def processes():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            is_engine = os.readlink(f"/proc/{process.pid}/fd/1").endswith("engine.log")
            if is_engine and process.cwd() == os.getcwd():
                found.append(process)
    return found


def check_sockets_and_crash_the_other(kv_engine):
    engines = [process for process in processes() if os.getpgid(process.pid) == process.pid]
    assert len(engines) == 2
    for engine in engines:
        family = [engine, *engine.children(recursive=True)]
        assert {link.laddr.ip for each in family for link in each.net_connections()} == {"127.0.0.1"}
    own = kv_engine.in_engine(lambda llm: __import__("os").getpid())
    (other,) = [process for process in engines if process.pid != own]
    other.send_signal(signal.SIGABRT)


@pair(NIXL, block_size=32, prefiller={"block_size": 16})
def test_pair(kv_engine):
    for name in ("hand-over", "failed-hand-over", "abort-in-hand-over", "preempt-after-hand-over"):
        assert kv_engine.run(name).findings == []
    assert kv_engine.run("aborts").findings == []
    check_sockets_and_crash_the_other(kv_engine)
    kv_engine.run("hand-over")


@pair(NIXL, block_size=64)
def test_freed_under_a_step(kv_engine):
    kv_engine.in_scheduler(lambda scheduler: setattr(scheduler, "defer_block_free", False))
    kv_engine.fail_on(kv_engine.run("aborts").findings)


@pair(NIXL, block_size=16, prefiller={"block_size": 32})
def test_refused(kv_engine):
    kv_engine.run("hand-over")


@pair(HASTY, block_size=16)
def test_freed_early(kv_engine):
    request = Request(name="handed", prompt=list(range(3, 40)), handed_over=True)
    kv_engine.fail_on(kv_engine.run(Workload("tight", [request], pool_blocks=4)).findings)


@pytest.mark.kvguard(
    model="tiny-mla-experts", engine={"data_parallel_size": 2, "enable_expert_parallel": True}, **SMALL
)
def test_replicas(kv_engine):
    run = kv_engine.run("one-token-prompts")
    assert run.findings == []
    assert any(done.name.endswith("in the second replica") for done in run.completions)
    check_sockets_and_crash_the_other(kv_engine)
    kv_engine.run("one-token-prompts")
"""


def errors(case):
    return [each for each in case["findings"] if each["severity"] == "error"]


def test_both_engines_are_checked_on_loopback_and_a_finding_names_its_own(kvguard, pytester, monkeypatch):
    pytester.makepyfile(hasty=CONNECTOR, test_them=TESTS)
    monkeypatch.setenv("PYTHONPATH", str(pytester.path), prepend=":")
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.2")  # the caller's is not used
    ran = kvguard("test_them.py", "--kvguard-device=virtual")

    def case_with(part):
        (case,) = [case for name, case in ran.cases.items() if part in name]
        return case

    for part, name, features in (
        ("from-bs16", "prefiller", {"feature:hand-over"}),
        ("experts", "second replica", {"feature:data-parallel", "feature:expert-parallel"}),
    ):
        case = case_with(part)
        assert [(each["rule"], each["facts"]) for each in errors(case)] == [("no-crash", [name])], ran.text
        assert features <= set(case["coverage"]["examined"])

    assert [each["rule"] for each in errors(case_with("bs64"))] == ["freed-after-last-write"]

    refused = case_with("from-bs32")
    assert (refused["outcome"], "not divisible" in refused["reason"]) == ("unsupported", True)

    (hasty,) = [case for name, case in ran.cases.items() if "bs16" in name and "from" not in name]
    found = [(each["rule"], each["facts"]) for each in errors(hasty)]
    assert ("load-holds-chain", ["unknown-bytes", "decoder"]) in found, ran.text
