"""Verdicts through the plugin, on fake engines: what is found or left out must reach the outcome."""

import pytest
from fakes import Crashing, OnRealGpu, StaleLength, WrongLogprobs, WrongSlot

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.engine.fake import FakeEngine

BUG = '[[matrix.known_failure]]\nrule = "{rule}"\nvllm = ">=0.1"\nlink = "https://example.org/1"\n'


@pytest.fixture
def suite(pytester):
    def make(*lines):
        text = "\n".join(["[[matrix]]", 'length = "autofit:256"', *lines])
        return f"--kvguard-suite={pytester.makefile('.toml', text)}"

    return make


def only(ran):
    (case,) = ran.cases.values()
    return case


def test_a_healthy_case_passes_and_says_what_it_covered(faked, suite):
    ran = faked(suite('backend = "FLASH_ATTN"'))
    coverage = only(ran)["coverage"]
    assert (ran.status, coverage["gaps"], coverage["waived"]) == (0, [], [])
    assert {"group:0:geometry", "group:0:ledger", "workload:preemption", "axis:backend"} <= {
        *coverage["examined"]
    }
    assert "workload:speculation" in coverage["inapplicable"]


@pytest.mark.parametrize(
    ("engine", "selection", "rule"),
    [
        (StaleLength, ["-k", "ledger"], "length-agrees"),
        (StaleLength, ["--setup-only"], "length-agrees"),
        (WrongSlot, ["-k", "logprobs"], "read-holds-chain"),
    ],
)
def test_an_error_fails_its_case_though_its_test_is_not_run(faked, suite, engine, selection, rule):
    ran = faked(suite(), *selection, engine=engine)
    assert (ran.status, only(ran)["outcome"]) == (1, "failed")
    assert rule in ran.text
    assert rule in (ran.folder / "report.md").read_text()


@pytest.mark.parametrize("engine", [StaleLength, WrongSlot])
def test_an_error_fails_its_case_though_its_check_is_not_listed(faked, suite, engine):
    ran = faked(suite('checks = "logprobs"'), engine=engine)
    assert (ran.status, only(ran)["outcome"]) == (1, "failed")


def test_a_deselected_check_is_shown_as_waived(faked, suite):
    ran = faked(suite(), "-k", "geometry")
    assert ran.status == 0
    assert {"check:ledger", "check:logprobs"} <= set(only(ran)["coverage"]["waived"])


def test_setting_up_alone_checks_nothing_and_is_not_green(faked, suite):
    ran = faked(suite(), "--setup-only")
    assert (ran.status, only(ran)["outcome"]) == (1, "error")


def test_a_case_whose_tests_start_no_engine_is_not_run(faked, pytester):
    pytester.makepyfile("""
        import pytest
        @pytest.mark.kvguard(block_size=16)
        def test_case(kv_case): pass
        @pytest.mark.kvguard(block_size=32)
        def test_engine(kv_snapshot): pass
    """)
    assert [case["outcome"] for case in faked().cases.values()] == ["not-run", "passed"]


def test_checks_that_were_asked_for_and_have_no_test_are_shown_as_waived(faked, suite, pytester):
    mine = pytester.makepyfile("def test_it(kv_snapshot): pass")
    ran = faked(mine, suite('workloads = "preemption"'))
    assert {"check:ledger", "check:logprobs", "workload:preemption"} <= set(only(ran)["coverage"]["waived"])


def test_a_named_workload_that_no_check_runs_is_shown_as_waived(faked, suite):
    ran = faked(suite('checks = "geometry"', 'workloads = "preemption"'))
    assert "waived: workload:preemption" in ran.text


def test_a_misspelt_check_does_not_delete_its_test(faked, pytester):
    pytester.makepyfile("""
        import pytest
        @pytest.mark.kvguard(block_size=16, check="ledgr")
        def test_it(kv_engine): pass
    """)
    assert "Unknown check 'ledgr'" in faked().text


class Blind(FakeEngine):
    """Its ledger sees only what `generate` asks for."""

    def run(self, workload, mode):
        trace = super().run(workload, mode)
        if workload.name != "generate":
            trace.activity.checked.clear()
        return trace


def test_a_narrow_test_answers_for_the_gaps_of_its_own_runs(faked, pytester):
    class AlsoWrong(WrongLogprobs, Blind):
        pass

    pytester.makepyfile("""
        import pytest
        @pytest.mark.kvguard(block_size=16, narrow=True, engine={"kv_sharing_fast_prefill": True})
        def test_it(kv_engine):
            assert not [each for each in kv_engine.run("aborts").findings if each.check == "ledger"]
    """)
    assert faked().status == 0
    assert only(faked(engine=AlsoWrong))["coverage"]["gaps"] == ["group:0:ledger"]


@pytest.mark.parametrize(("waive", "state"), [([], "gaps"), (["group:0:ledger"], "waived")])
def test_a_waiver_is_its_own_tests_and_never_reads_as_examined(faked, pytester, waive, state):
    pytester.makepyfile(
        test_mine="""
        import pytest
        @pytest.mark.kvguard(length="autofit:256", waive="group:0:ledger")
        def test_it(kv_engine): kv_engine.generate([[5]])
    """
    )
    text = f'tests = "test_mine.py"\n[[matrix]]\nlength = "autofit:256"\nwaive = {waive}'
    ran = faked(f"--kvguard-suite={pytester.makefile('.toml', text)}", engine=Blind)
    assert "group:0:ledger" in only(ran)["coverage"][state]


@pytest.mark.parametrize(("engine", "outcome"), [("{}", "known-failure"), ("{ enable_dbo = true }", "error")])
def test_a_known_crash_excuses_only_what_it_left_unfinished(faked, suite, engine, outcome):
    option = suite('checks = "ledger"', f"engine = {engine}", BUG.format(rule="no-crash"))
    assert only(faked(option, engine=Crashing))["outcome"] == outcome


def test_a_tests_own_run_needs_a_tolerance_with_power(faked, pytester):
    pytester.makepyfile("""
        import pytest
        @pytest.mark.kvguard(reference="cold-prefill")
        def test_it(kv_engine): kv_engine.fail_on(kv_engine.run("aborts").findings)
    """)
    assert "it cannot fail" in only(faked())["reason"]


@pytest.mark.parametrize(("narrow", "status"), [(False, 1), (True, 0)])
def test_only_a_test_that_narrows_itself_may_pass_over_an_error(faked, pytester, narrow, status):
    pytester.makepyfile(f"""
        import pytest
        @pytest.mark.kvguard(block_size=16, narrow={narrow})
        def test_it(kv_engine):
            assert kv_engine.generate([[5, 6]])
    """)
    ran = faked(engine=WrongSlot)
    assert ran.status == status
    assert "read-holds-chain" in ran.text


@pytest.mark.parametrize(("crashes", "outcome"), [(True, "failed"), (False, "error")])
def test_catching_the_exception_does_not_make_a_case_pass(faked, pytester, crashes, outcome):
    class Broken(FakeEngine):
        def run(self, workload, mode):
            if crashes:
                self.go_down()
            raise SetupError("The disk is full.")

    pytester.makepyfile("""
        import contextlib, pytest
        @pytest.mark.kvguard(block_size=16)
        def test_it(kv_engine):
            with contextlib.suppress(Exception):
                kv_engine.check("ledger")
    """)
    ran = faked(engine=Broken)
    assert (ran.status, only(ran)["outcome"]) == (1, outcome)


def test_each_test_of_a_case_gets_its_own_workloads(faked, pytester):
    class BadHits(WrongSlot):
        workloads = ("prefix-hits",)

    pytester.makepyfile("""
        import pytest
        @pytest.mark.kvguard(block_size=16, workloads="one-token-prompts")
        def test_first(kv_engine): kv_engine.fail_on(kv_engine.check("ledger"))
        @pytest.mark.kvguard(block_size=16, workloads="prefix-hits")
        def test_second(kv_engine): kv_engine.fail_on(kv_engine.check("ledger"))
    """)
    assert only(faked(engine=BadHits))["tests"] == {"test_first": "passed", "test_second": "failed"}


@pytest.mark.parametrize(("waive", "outcome"), [([], "error"), (["workload:speculation"], "not-run")])
def test_a_workload_that_a_test_names_must_run(faked, pytester, waive, outcome):
    pytester.makepyfile(f"""
        import pytest
        @pytest.mark.kvguard(block_size=16, waive={waive})
        def test_it(kv_engine): kv_engine.run("speculation")
    """)
    assert only(faked())["outcome"] == outcome


def test_a_gap_is_an_error_that_names_its_waiver(faked, suite):
    lines = ["engine = { kv_sharing_fast_prefill = true }"]
    ran = faked(suite(*lines))
    assert (ran.status, only(ran)["outcome"]) == (1, "error")
    assert "--kvguard-waive feature:fast-prefill" in ran.text
    ran = faked(suite(*lines), "--kvguard-waive", "Feature:fast-prefill")
    assert (ran.status, only(ran)["coverage"]["gaps"]) == (0, [])
    ran = faked(suite(*lines, 'waive = ["feature:fast-prefill"]'))
    assert (ran.status, "feature:fast-prefill" in only(ran)["coverage"]["waived"]) == (0, True)


def test_a_waiver_excuses_no_finding(faked, suite):
    ran = faked(suite(), "--kvguard-waive=check:ledger,group:0,workload:prefix-hits", engine=WrongSlot)
    assert (ran.status, only(ran)["outcome"]) == (1, "failed")


@pytest.mark.parametrize("name", ["workload:preemtion", "preemption", "feature:nothing", "group:x"])
def test_a_misspelt_waiver_is_refused(faked, suite, name):
    ran = faked(suite(), f"--kvguard-waive={name}")
    assert ran.status == pytest.ExitCode.USAGE_ERROR
    assert f"no subject {name!r}" in ran.text


def test_a_rule_that_compared_nothing_cannot_be_asserted_on(faked, pytester):
    pytester.makepyfile("""
        import pytest
        pytestmark = pytest.mark.kvguard(block_size=16)
        def test_right(kv_engine): assert kv_engine.findings_of("block-size-agrees") == []
        def test_rule(kv_engine): assert kv_engine.findings_of("block-size-agree") == []
        def test_place(kv_engine): assert kv_engine.findings_of("block-size-agrees", "nowhere") == []
    """)
    assert only(faked())["tests"] == {"test_right": "passed", "test_rule": "error", "test_place": "error"}


@pytest.mark.parametrize(
    ("signature", "outcome"),
    [
        ('facts = ["never-written"]', "known-failure"),
        ('message = "wrong slot"', "known-failure"),
        ('facts = ["never-written", "after-preemption"]', "failed"),
        ('message = "another text"', "failed"),
    ],
)
def test_a_known_failure_excuses_only_its_own_signature(faked, suite, signature, outcome):
    option = suite('checks = "ledger"', BUG.format(rule="read-holds-chain"), signature)
    assert only(faked(option, engine=WrongSlot))["outcome"] == outcome


@pytest.mark.parametrize(
    ("engine", "rules", "outcome", "reason"),
    [
        (
            OnRealGpu,
            ["copy-waits-for-source"],
            "not-run",
            "only the virtual GPU checks copy-waits-for-source",
        ),
        (OnRealGpu, ["copy-waits-for-source", "read-holds-chain"], "failed", "breaks read-holds-chain"),
        (FakeEngine, ["copy-waits-for-source"], "failed", "no longer breaks copy-waits-for-source"),
    ],
)
def test_a_known_failure_is_owed_only_where_its_rule_is_checked(faked, suite, engine, rules, outcome, reason):
    option = suite('checks = "ledger"', *(BUG.format(rule=rule) for rule in rules))
    case = only(faked(option, engine=engine))
    assert (case["outcome"], reason in case["reason"]) == (outcome, True)


@pytest.mark.parametrize("selection", [[], ["-k", "ledger"]])
def test_runxfail_turns_a_known_failure_red(faked, suite, selection):
    option = suite(BUG.format(rule="length-agrees"), 'check = "geometry"')
    assert only(faked(option, *selection, engine=StaleLength))["outcome"] == "known-failure"
    assert only(faked(option, *selection, "--runxfail", engine=StaleLength))["outcome"] == "failed"


class TestTheFuzzersConfirmation:
    """A dry run breaks a rule. Whatever the full engine then does is reported, even past the deadline."""

    class BreaksWhenDry(FakeEngine):
        has_broken = False

        def run(self, workload, mode):
            if mode == "dry":
                self.has_broken = True
                self.ledger_findings.append(Finding(check="ledger", rule="read-holds-chain", message="dry"))
            elif self.has_broken:
                self.when_confirming()
            return super().run(workload, mode)

        def when_confirming(self):
            pass

    def fuzzed(self, faked, suite, engine):
        fuzz = "fuzz = { engines = 1, seconds = 0.001, min_schedules = 5 }"
        return only(faked(suite('checks = "fuzz"', fuzz), engine=engine))

    def test_a_crash(self, faked, suite):
        class Crashes(self.BreaksWhenDry):
            def when_confirming(self):
                self.go_down()

        case = self.fuzzed(faked, suite, Crashes)
        assert (case["outcome"], case["findings"][0]["rule"]) == ("failed", "no-crash")

    def test_another_rule(self, faked, suite):
        class BreaksAnother(self.BreaksWhenDry):
            def when_confirming(self):
                self.ledger_findings.append(Finding(check="ledger", rule="index-in-bounds", message="full"))

        case = self.fuzzed(faked, suite, BreaksAnother)
        assert (case["outcome"], case["findings"][0]["rule"]) == ("failed", "index-in-bounds")

    def test_a_stall_that_the_full_engine_lacks_does_not_end_the_search(self, faked, suite):
        class StallsWhenDry(FakeEngine):
            def run(self, workload, mode):
                if mode == "dry":
                    self.ledger_findings.append(Finding(check="ledger", rule="request-finishes", message=""))
                return super().run(workload, mode)

        case = self.fuzzed(faked, suite, StallsWhenDry)
        assert (case["outcome"], len(case["findings"]) > 1) == ("passed", True)

    def test_nothing(self, faked, suite):
        case = self.fuzzed(faked, suite, self.BreaksWhenDry)
        assert (case["outcome"], {each["severity"] for each in case["findings"]}) == ("passed", {"warning"})
