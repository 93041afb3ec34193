"""Whom a failure blames. The exceptions are real, and come from code that bears vLLM's or kvguard's names."""

import errno
import os
import signal
import textwrap

import pydantic
import pytest

from pytest_kvguard.domain import errors
from pytest_kvguard.domain.errors import NotRunError, RefusedError, SetupError
from pytest_kvguard.domain.findings import EngineDownError
from pytest_kvguard.engine.child import ChildLostError
from pytest_kvguard.engine.diagnosis import Diagnosis, imports
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.support import installation, journal
from pytest_kvguard.support.journal import BackendLoad, Entry, Journal, Raised

SELECT = "vllm.platforms.cuda:get_attn_backend_cls"
BACKEND = "vllm.v1.attention.backends.acme:supports_combination"
CONFIG = "vllm.engine.arg_utils:create_engine_config"
PLANNER = "vllm.v1.core.kv_cache_utils:get_kv_cache_configs"
REQUEST = "vllm.v1.engine.llm_engine:add_request"
STEP = "vllm.v1.worker.gpu_worker:execute_model"
DRIVER = "pytest_kvguard.inside.driver:run"
KERNEL = "pytest_kvguard.virtual_gpu.kernels.cache:write"
TOO_SMALL = "raise ValueError('too small')"
ENDINGS = {
    EngineDownError: "failed",
    RefusedError: "unsupported",
    NotRunError: "not-run",
    SetupError: "error",
}


def raised(body, *stack, **names):
    """Runs `body` in the last of a stack of functions, each named as module:function."""
    inner = None
    for place in reversed(stack):
        module, function = place.split(":")
        scope = {"__name__": module, "__package__": module.rpartition(".")[0], "inner": inner, **names}
        source = "def f(*args, **kwargs):\n" + textwrap.indent("inner()" if inner else body, "  ")
        exec(source, {**vars(errors), "__spec__": None, **scope}, scope)
        inner = scope["f"]
        inner.__code__ = inner.__code__.replace(co_name=function)
    with pytest.raises(Exception) as caught:  # noqa: PT011
        inner()
    return Raised.model_validate_json(Raised.of(caught.value).model_dump_json())


def wrapping(body, wrapper="RuntimeError('it failed')"):
    return f"try:\n  {body}\nexcept Exception as error:\n  raise {wrapper} from error"


def outcome(ending):
    return next(name for kind, name in ENDINGS.items() if isinstance(ending, kind))


@pytest.fixture
def diagnosis(tmp_path):
    def make(*entries, virtual=True, has_started=False, **table):
        for entry in entries:
            journal.write(tmp_path, "process", entry)
        return Diagnosis(Case(**table), virtual, has_started, Journal(tmp_path), tmp_path / "log")

    return make


@pytest.fixture
def blame(diagnosis):
    """`again` is what the case raises without the user's settings."""

    def judge(error, *entries, again=None, **table):
        return diagnosis(*entries, **table).of_exception(error, lambda _case: again)

    return judge


def invalid(reasons):
    return f'raise ValueError("not valid. Reason: {reasons}")'


@pytest.mark.parametrize(
    ("block_size", "error", "expected"),
    [
        (16, raised(invalid(["block_size not supported"]), SELECT), "unsupported"),
        (None, raised(invalid(["compute capability not supported"]), SELECT), "unsupported"),
        (16, raised(invalid(["dtype not supported"]), SELECT, "vllm.platforms.cuda:helper"), "unsupported"),
        (128, raised("raise ValueError('a block cannot be split into 2')", PLANNER), "unsupported"),
        (None, raised("raise ValueError('a block cannot be split into 2')", PLANNER), "failed"),
        (None, raised(invalid(["block_size not supported"]), SELECT), "failed"),
        (16, raised("a, b = 1, 2, 3", SELECT), "failed"),
        (16, raised("a, b = 1, 2, 3", SELECT, BACKEND), "failed"),
        (16, raised(TOO_SMALL, SELECT, BACKEND), "failed"),
        (16, raised(wrapping("int('x')", "ValueError('not valid')"), SELECT), "failed"),
        (16, raised("raise KeyError('oops')", SELECT), "failed"),
        (16, raised(invalid(["ImportError"]), SELECT), "failed"),
        (16, raised(invalid(["required dependencies not available"]), SELECT), "error"),
        (16, raised(invalid(["dtype not supported", "acme is not installed"]), SELECT), "unsupported"),
        (16, raised(TOO_SMALL, STEP), "failed"),
    ],
)
def test_only_a_deliberate_refusal_of_what_was_asked_for_is_unsupported(blame, block_size, error, expected):
    assert outcome(blame(error, block_size=block_size)) == expected


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (raised("raise ImportError('cannot import name', name='vllm.v1.utils')", BACKEND), "failed"),
        (raised("raise ImportError('broken')", BACKEND), "failed"),
        (raised("undefined_name", "vllm.v1.attention.backends.acme:<module>"), "failed"),
        (raised("import acme_kernels", BACKEND), "error"),
        (raised("import vllm_acme_kernels", BACKEND), "error"),
        (raised("raise ImportError('Please install acme')", BACKEND), "error"),
        (raised("raise ImportError('no module', name='vllm._flashmla_C')", BACKEND), "error"),
        (raised("raise ImportError('no module', name='vllm._C')", BACKEND), "error"),
        (raised("raise ImportError('no module', name='vllm._custom_ops')", BACKEND), "failed"),
        (raised("raise RuntimeError('versions differ')", BACKEND, "acme:<module>", "acme:check"), "error"),
    ],
)
def test_a_backend_that_does_not_import_is_never_a_refusal(blame, diagnosis, error, expected):
    entry = Entry(backend=BackendLoad(kind="attention", name="ACME", failure=error))
    refused = blame(raised(invalid(["dtype not supported"]), SELECT), entry)
    for ending in (refused, diagnosis().of_answer()):
        assert outcome(ending) == expected
        assert "backend ACME does not import" in str(ending)


def test_only_a_backend_that_vllm_would_have_preferred_is_missed():
    failure = raised("import acme_kernels", BACKEND)
    chosen = BackendLoad(kind="attention", name="CHOSEN")
    broken = BackendLoad(kind="attention", name="BROKEN", failure=failure)
    prefill = BackendLoad(kind="MLA prefill", name="BROKEN", failure=failure)
    assert imports.passed_over([broken, chosen], {"CHOSEN"}) == broken
    assert imports.passed_over([chosen, broken], {"CHOSEN"}) is None
    assert imports.passed_over([chosen, prefill], {"CHOSEN"}) == prefill


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        (errno.ENOSPC, "Make room"),
        (errno.EDQUOT, "Make room"),
        (errno.EMFILE, "ulimit -n"),
        (errno.EROFS, "writable"),
        (errno.EACCES, "writable"),
        (errno.ENOMEM, "memory"),
        (errno.ENOENT, None),
    ],
)
def test_the_machines_errors_are_found_anywhere_in_the_chain(blame, code, remedy):
    fail = f"raise OSError({code}, 'no')"
    in_words = f"raise RuntimeError('gloo: {os.strerror(code)}')"
    for body in (fail, wrapping(fail), wrapping(fail).replace("from error", "from None"), in_words):
        ending = blame(raised(body, STEP))
        assert outcome(ending) == ("error" if remedy else "failed")
        assert (remedy or "no-crash") in str(ending)


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (-signal.SIGKILL, "error"),
        (-signal.SIGTERM, "error"),
        (None, "error"),
        (-signal.SIGSEGV, "failed"),
        (-signal.SIGABRT, "failed"),
        (1, "failed"),
    ],
)
def test_a_kill_from_outside_is_no_crash(diagnosis, status, expected):
    assert outcome(diagnosis().of_loss(ChildLostError("was ended", hung=False, status=status))) == expected


@pytest.mark.parametrize(("code", "expected"), [(-9, "error"), (-11, "failed")])
def test_nor_is_a_kill_of_a_worker(blame, tmp_path, code, expected):
    (tmp_path / "log").write_text(f"Worker proc VllmWorker-1 died unexpectedly (exit code: {code})\n")
    assert outcome(blame(raised("raise RuntimeError('cancelled')", STEP))) == expected


@pytest.mark.parametrize(("free_blocks", "expected"), [(0, "error"), (10_000, "failed")])
def test_a_silent_end_on_a_full_disk_is_the_disks(diagnosis, monkeypatch, free_blocks, expected):
    disk = os.statvfs_result((4096, 4096, 20_000, free_blocks, free_blocks, 9, 9, 9, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _folder: disk)
    assert outcome(diagnosis().of_loss(ChildLostError("was ended", hung=False, status=1))) == expected


def test_a_hang_shows_its_stacks_and_no_control_character(diagnosis, blame, tmp_path):
    (tmp_path / "log").write_bytes(b"\x1b[2J\x00\xff noise\n" * 1000)
    hang = diagnosis().of_loss(ChildLostError("made no progress", hung=True, stacks="line 3 in wait"))
    assert (hang.finding.rule, "in wait" in str(hang)) == ("no-hang", True)
    crash = blame(raised(r"raise RuntimeError('\x1b[2J\ud800')", STEP))
    assert all(line.isprintable() for line in f"{hang}\n{crash}".split("\n"))


@pytest.mark.parametrize(
    ("error", "has_started", "is_rejection"),
    [
        (raised(TOO_SMALL, CONFIG), False, True),
        (raised("assert False, 'too small'", CONFIG), False, True),
        (raised("'8' < 1", CONFIG), False, True),
        (raised(TOO_SMALL, PLANNER), False, True),
        (raised(TOO_SMALL, REQUEST), True, True),
        (raised("undefined_name", CONFIG), False, False),
        (raised("a, b = 1, 2, 3", PLANNER), False, False),
        (raised("assert False", PLANNER), False, False),
        (raised(TOO_SMALL, STEP), False, False),
        (raised(TOO_SMALL, "vllm.v1.core.block_pool:get_new_blocks"), True, False),
    ],
)
def test_a_rejection_blames_the_users_settings_only_if_it_goes_with_them(
    blame, error, has_started, is_rejection
):
    given = {"engine": {"max_logprobs": 1}, "has_started": has_started}
    ending = blame(error, **given)
    assert outcome(ending) == ("error" if is_rejection else "failed")
    assert ("engine.max_logprobs" in str(ending)) == is_rejection
    assert outcome(blame(error, again=error, **given)) == "failed"
    assert outcome(blame(error, has_started=has_started)) == "failed"


def test_a_misspelt_key_in_a_table_of_settings_is_the_users(blame):
    refusal = wrapping("next(iter(()))", "ValueError('Field not found')")
    error = raised(refusal, "vllm.entrypoints.llm:_make_config", "vllm.config.utils:get_field")
    given = {"engine": {"attention_config": {"bakend": "FLASH_ATTN"}}}
    assert "engine.attention_config" in str(blame(error, **given))
    assert outcome(blame(error, again=error, **given)) == "failed"


def test_a_model_type_that_is_newer_than_transformers_is_not_vllms_crash(blame):
    words = "has model type `acme` but Transformers does not recognize this architecture."
    ending = blame(raised(f"raise ValueError({words!r})", CONFIG), model="tiny-lightning")
    assert (outcome(ending), "Install the newest" in str(ending)) == ("error", True)
    assert outcome(blame(raised(TOO_SMALL, CONFIG), model="tiny-lightning")) == "failed"


def test_a_length_is_the_users_only_while_vllm_reads_its_settings(blame):
    assert outcome(blame(raised(TOO_SMALL, CONFIG), length="reduced:9000")) == "error"
    assert outcome(blame(raised(TOO_SMALL, PLANNER), length="reduced:256")) == "failed"


def test_a_hybrids_fitted_pool_is_blamed_only_if_one_request_at_once_is_accepted(blame, diagnosis):
    hybrid = {"model": "tiny-lightning", "length": "autofit:256"}
    error = raised("raise ValueError('max_num_seqs (8) exceeds available Mamba cache blocks (6)')", PLANNER)
    ending = diagnosis(**hybrid).of_exception(
        error, lambda case: None if case.spec.engine == {"max_num_seqs": 1} else error
    )
    assert (outcome(ending), "lower engine.max_num_seqs" in str(ending)) == ("error", True)
    other = raised(TOO_SMALL, CONFIG)
    assert {outcome(blame(error, again=again, **hybrid)) for again in (error, other)} == {"failed"}
    assert outcome(blame(error, **hybrid | {"length": "reduced:256"})) == "failed"
    assert outcome(blame(raised(TOO_SMALL, PLANNER), **hybrid)) == "failed"


def test_an_untrusted_model_may_be_rejected_but_not_for_vllms_own_block_size(blame):
    assert outcome(blame(raised(TOO_SMALL, PLANNER), model="acme/large")) == "error"
    assert (
        outcome(blame(raised(invalid(["block_size not supported"]), SELECT), model="acme/large")) == "failed"
    )


@pytest.mark.parametrize(("size", "expected"), [("0", "error"), ("x", "failed")])
def test_pydantic_does_not_make_an_accident_a_rejection(blame, size, expected):
    class Config(pydantic.BaseModel):
        size: str

        @pydantic.field_validator("size")
        def check(cls, size):
            if int(size) < 1:
                raise ValueError("too small")

    error = raised(f"Config(size={size!r})", CONFIG, Config=Config)
    assert outcome(blame(error, engine={"seed": 1})) == expected


@pytest.mark.parametrize("module", ["probe.watcher", "ledger.ledger", "faults.startup", "service", "driver"])
def test_a_mistake_in_kvguards_code_is_kvguards(blame, module):
    own = f"pytest_kvguard.inside.{module}:work"
    for error in (raised("{}['gone']", STEP, own), raised(TOO_SMALL, STEP, own, "numpy.lib:stack")):
        assert "kvguard's own code failed" in str(blame(error))
    assert outcome(blame(raised("{}['gone']", own, STEP))) == "failed"


@pytest.mark.parametrize(
    "error",
    [
        raised("int(*args, **{**kwargs, 'no': 1})", STEP, "pytest_kvguard.inside.probe.hooks:watched"),
        raised("raise RuntimeError('2 requests had not finished')", DRIVER),
        raised("raise RuntimeError('blocks are still held')", DRIVER, "pytest_kvguard.inside.upkeep:reset"),
        raised("raise KernelRuleError('pages of 16')", STEP, KERNEL),
        raised("[][9]", STEP, KERNEL),
    ],
)
def test_what_kvguard_only_reports_or_passes_on_is_vllms(blame, error):
    assert outcome(blame(error, has_started=True)) == "failed"


def test_an_argument_or_attribute_that_a_stand_in_lacks_is_the_virtual_gpus_gap(blame):
    from pytest_kvguard.virtual_gpu.kernels import cache, flashinfer

    def vllms_own():
        pass

    for body in ("kernel(window=4)", "wrapper.new_method"):
        wrapper = object.__new__(flashinfer.PagedDecode)
        error = raised(body, STEP, kernel=cache.concat_and_cache_mla, wrapper=wrapper)
        assert "The virtual GPU has no reference" in str(blame(error))
        assert outcome(blame(raised(body, STEP, kernel=vllms_own, wrapper=vllms_own))) == "failed"


@pytest.mark.parametrize(
    "error",
    [
        raised(
            """raise NotImplementedError("Could not run 'a::b' with arguments from the 'CPU' backend")""",
            STEP,
        ),
        raised("raise RuntimeError('no GPU')", STEP, "flashinfer.jit.core:build"),
    ],
)
def test_a_lack_of_the_virtual_gpu_says_that_it_is_one(blame, error):
    assert "The virtual GPU has no" in str(blame(error, engine={"enable_sleep_mode": True}))
    assert outcome(blame(error, virtual=False)) == "failed"


def test_a_missing_kernel_is_an_error_whatever_vllm_makes_of_it(blame, diagnosis):
    assert diagnosis(has_started=True).of_answer() is None
    assert outcome(blame(raised(wrapping("raise MissingKernelError('swap')"), STEP))) == "error"
    assert "no reference for swap" in str(
        diagnosis(Entry(missing_kernel="swap"), has_started=True).of_answer()
    )
    assert "no reference for swap" in str(blame(raised("[][9]", STEP)))


def test_the_earliest_failure_among_the_processes_is_the_cause(tmp_path):
    journal.write(tmp_path, "rank1", Entry(raised=raised(TOO_SMALL, STEP)))
    journal.write(tmp_path, "rank0", Entry(raised=raised("raise RuntimeError('peer closed')", STEP)))
    assert Journal(tmp_path).first_raised().message == "too small"


def test_a_crash_names_the_exception_that_it_began_with_however_long_its_trace(blame):
    error = raised(wrapping(TOO_SMALL, "RuntimeError('it failed' + '\\n...' * 40)"), DRIVER, STEP)
    assert "It was raised from ValueError: too small" in str(blame(error, has_started=True))


@pytest.mark.parametrize(
    ("runner", "runners", "expected"),
    [("v2", ("v1", "v2"), "not-run"), ("auto", ("v1", "v2"), "failed"), ("v2", ("v2",), "failed")],
)
def test_what_a_named_runner_lacks_is_not_run_only_where_vllm_has_another(
    blame, monkeypatch, runner, runners, expected
):
    monkeypatch.setattr(installation, "runners", lambda: runners)
    error = raised("raise ValueError('Model Runner V2 does not yet support: hybrids')", CONFIG)
    assert outcome(blame(error, runner=runner, again=error)) == expected
