"""Whether vLLM rejected the user's settings, as opposed to those that kvguard chose."""

from collections.abc import Callable

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.engine.diagnosis import selection
from pytest_kvguard.matrix import axes
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.models import families
from pytest_kvguard.support import installation
from pytest_kvguard.support.raised import Raised

# Builds another case's engine, makes the same call of it, and gives what that raises.
Retry = Callable[[Case], Raised | None]

_READING_A_TABLE = "_make_config"  # such as attention_config
_READING_SETTINGS = ("create_engine_config", _READING_A_TABLE)
_LOADING_THE_MODEL = "load_model"
_TAKING_A_REQUEST = "add_request"
_RUNNING_THE_MODEL = ("_dummy_run", "compile_or_warm_up_model", "execute_model")
_REJECTIONS = ("ValueError", "NotImplementedError", "VLLMClientError")
_TOO_FEW_STATES = "exceeds available Mamba cache"
_UNKNOWN_MODEL_TYPE = "Transformers does not recognize this architecture"


def rejection(case: Case, raised: Raised, has_started: bool, retry: Retry) -> SetupError | None:
    """A broken vLLM rejects good settings in the same words, so the case is tried without the user's."""
    spec = case.spec
    if selection.is_about_own_block_size(spec, raised):
        return None
    is_reading = raised.passed_through(*_READING_SETTINGS)
    is_clean = _is_clean(raised, has_started)
    model = families.describe(spec.model)
    if model.is_twin and not model.is_trusted and raised.passed_through(_LOADING_THE_MODEL):
        return SetupError(
            f"{spec.model} cannot be twinned: this vLLM cannot load the shrunk model. "
            f"Name the model itself, on a real GPU. vLLM says:\n{raised.summary}"
        )
    if not model.is_trusted:  # the model may be what it rejects
        if is_clean or is_reading:
            return _error(f"the model {spec.model} or this case's settings", raised)
        return None
    if is_reading and _UNKNOWN_MODEL_TYPE in raised.message:
        return SetupError(
            f"transformers {installation.version('transformers')} is too old for {spec.model}. "
            "Install the newest that this vLLM allows."
        )

    if is_clean and _has_too_few_states(case, raised, retry):
        return SetupError(
            "The pool that kvguard fitted to this length cannot hold a state for each request at once. "
            f"Name a longer length, or lower engine.max_num_seqs. vLLM says:\n{raised.message}"
        )

    is_mistyped = is_reading and raised.is_a("TypeError")
    without: dict[str, object] = {}
    names: list[str] = []
    if is_clean or is_mistyped:
        without |= {"engine": {}, "env": {}}
        names += [f"engine.{name}" for name in spec.engine] + [f"env.{name}" for name in spec.env]
    if is_clean and is_reading:  # later on, these two are as sound as the pool that kvguard sizes for them
        without |= {axis: axes.DEFAULTS[axis] for axis in ("length", "speculation")}
        if spec.named_length:
            names.append("length")
        if spec.speculation != axes.DEFAULTS["speculation"]:
            names.append("speculation")
    if not names or _is_same(retry(case.replace(**without)), raised):
        return None
    return _error(f"this case's settings ({', '.join(names)})", raised)


def _has_too_few_states(case: Case, raised: Raised, retry: Retry) -> bool:
    """Under whole graphs, vLLM wants a block for each. A fit takes no account of that."""
    spec = case.spec
    if not spec.is_fitted or spec.sizes_own_pool or _TOO_FEW_STATES not in raised.message:
        return False
    return retry(case.replace(engine={**spec.engine, "max_num_seqs": 1})) is None


def _is_clean(raised: Raised, has_started: bool) -> bool:
    """Raised on purpose, where vLLM checks what it is given. From within a step it is a crash."""
    if raised.passed_through(_READING_A_TABLE) and raised.is_deliberate:  # whatever told it of a wrong key
        return True
    if not all(link.is_deliberate for link in (raised, *raised.causes)):
        return False
    if raised.passed_through(*_READING_SETTINGS):
        return not raised.is_a("ImportError")
    if not raised.is_a(*_REJECTIONS):
        return False
    if has_started:
        return raised.passed_through(_TAKING_A_REQUEST)
    return not raised.passed_through(*_RUNNING_THE_MODEL)


def _is_same(again: Raised | None, raised: Raised) -> bool:
    return again is not None and _place(again) == _place(raised)


def _place(raised: Raised) -> object:
    return raised.origin.types, raised.origin.frames[-1:]


def _error(what: str, raised: Raised) -> SetupError:
    return SetupError(f"vLLM rejects {what}; correct them in the suite. It says:\n{raised.message}")
