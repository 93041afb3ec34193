"""pytest's hooks. Every pytest run loads this file, so it imports nothing more until kvguard is used."""

import contextlib
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_kvguard import options
from pytest_kvguard.fixtures import kv_case, kv_engine, kv_snapshot, kv_trial  # noqa: F401

if TYPE_CHECKING:
    from pytest_kvguard.session.session import Session

_WAS_CONFIGURED = pytest.StashKey[bool]()


def _session(config: pytest.Config) -> "Session":
    from pytest_kvguard.session import session

    return session.activate(config)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    options.add(parser)
    config = pluginmanager.getplugin("pytestconfig")
    if isinstance(config, pytest.Config):
        config.add_cleanup(lambda: _clear_report_if_stopped_early(config))


def _clear_report_if_stopped_early(config: pytest.Config) -> None:
    """After an unknown option or a broken conftest, pytest calls no further hook."""
    parsed = getattr(config, "known_args_namespace", None)
    if _WAS_CONFIGURED in config.stash or parsed is None or options.is_listing(parsed):
        return
    if folders := options.typed(config).get("report"):
        from pytest_kvguard.domain.errors import SetupError
        from pytest_kvguard.session import session

        with contextlib.suppress(SetupError):  # pytest's own error comes first
            session.clear_reports(folders)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    parsed = vars(early_config.known_args_namespace)
    chooses_cases = any(parsed.get(f"kvguard_{name}") for name in options.CHOOSE_CASES)
    if chooses_cases or parsed.get("kvguard_vllm"):
        from pytest_kvguard.session import chosen_vllm

        chosen_vllm.follow(early_config, options.typed(early_config).get("vllm", []))
        if chooses_cases:
            chosen_vllm.skip_conftest_of_vllms_tests(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_WAS_CONFIGURED] = True
    config.addinivalue_line("markers", "kvguard(**axes): run this test on each case of a kvguard matrix")
    if options.is_any_given(config):
        _session(config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "kv_case" in metafunc.fixturenames:
        _session(metafunc.config).collection.parametrize(metafunc)
    elif "kv_trial" in metafunc.fixturenames:
        _session(metafunc.config).collection.parametrize_trials(metafunc)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Collector) -> Generator[None, Any, Any]:
    made = yield
    if isinstance(made, list) and options.is_active(collector.config):
        return _session(collector.config).collection.without_placeholders(made)
    return made


@pytest.hookimpl(wrapper=True)  # before -k and -m choose among the items
def pytest_collection_modifyitems(
    session: pytest.Session, items: list[pytest.Item]
) -> Generator[None, None, None]:
    config = session.config
    if options.runs_own_tests(config):
        items[:] = _session(config).collection.suite_items(session)
    elif not items and not session.testsfailed and options.is_named(config):
        items[:] = _session(config).collection.fall_back_to_smoke(session)
    return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any) -> None:
    # Only workers collect, so this is how the controller learns that kvguard is in use.
    if options.plan_file(node.workerinput["testrunuid"]).exists():
        _session(node.config).adopt_workers_plan(node)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    if options.is_named(config) and not options.is_active(config):
        terminalreporter.write_line(options.CHECKED_NOTHING, yellow=True)
