"""What must hold of any case of the `pull-request` suite on the pinned vLLM."""

from pytest_kvguard.matrix import suite
from pytest_kvguard.matrix.expand import expand

CASES = {case.id: case for case in expand(suite.load("pull-request").tables)}
KNOWN_CRASH = "b200-tiny-mla-FLASHINFER_MLA-bs32-reduced521-7e727d"


def test_the_whole_suite_is_green_and_each_pass_has_looked(kvguard, in_engines):
    in_engines("launch_log")
    ran = kvguard("--kvguard-suite=pull-request", "-n2")
    assert (ran.status, ran.cases[KNOWN_CRASH]["outcome"]) == (0, "known-failure"), ran.text
    passed = [case for case in ran.cases.values() if case["outcome"] == "passed"]
    assert len(passed) > 0.85 * sum(bool(case.required) for case in CASES.values())
    guards = [ran.cases[name] for name, case in CASES.items() if not case.required]
    assert {guard["outcome"] for guard in guards} == {"unsupported"}
    for case in passed:
        _require_a_full_look(case, (ran.folder / "cases" / case["id"] / "engine.log").read_text())


def _require_a_full_look(record, log):
    case, metrics, examined = CASES[record["id"]], record["metrics"], set(record["coverage"]["examined"])
    assert record["coverage"]["waived"] == [], case.id
    assert metrics["replayed_steps"] >= metrics["padded_steps"] > 0, case.id
    if case.scale == "small":
        assert "workload:prefix-hits" in examined, case.id
        assert ("workload:preemption" in examined) == case.ask.has_default_workloads, case.id
    if "lost_write_signal" in metrics and not case.engine:
        assert record["logprobs"]["tolerance"] < metrics["lost_write_signal"], case.id
    if case.spec.connector.get("kv_connector") == "SimpleCPUOffloadConnector":
        assert {"feature:connector", "workload:failed-load"} <= examined, case.id
    if case.speculation == "eagle":
        assert {"feature:drafter-steps", "workload:speculation"} <= examined, case.id
    if case.model in ("tiny-gdn", "tiny-mamba2") and case.length == "autofit":  # they took their GPU's path
        assert "launched get_aligned_state_indices_multi_group_kernel" in log, case.id
