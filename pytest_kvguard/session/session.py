"""The session object, registered once kvguard is in use."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import pytest

from pytest_kvguard import options
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.engine.servers import Servers
from pytest_kvguard.report import folder, terminal
from pytest_kvguard.session import chosen_vllm, request, serve, signals
from pytest_kvguard.session.collection import Collection
from pytest_kvguard.session.engines import Engines
from pytest_kvguard.session.other_failures import OtherFailures
from pytest_kvguard.session.plan import Plan
from pytest_kvguard.session.results import Results
from pytest_kvguard.session.trials import Trials
from pytest_kvguard.session.user_terminal import UserTerminal
from pytest_kvguard.support import files


def activate(config: pytest.Config) -> "Session":
    if not options.is_active(config):
        try:
            config.pluginmanager.register(Session(config), options.SESSION_PLUGIN)
        except SetupError as error:
            raise pytest.UsageError(f"kvguard: {error}") from None
    session = config.pluginmanager.getplugin(options.SESSION_PLUGIN)
    assert isinstance(session, Session)
    return session


def clear_reports(folders: list[str]) -> None:
    """`folders` are as typed, and not yet checked."""
    for name in folders:
        if name.strip():
            folder.clear(Path(name).absolute())


class Session:
    """Sets up kvguard's other plugins. Under xdist the controller has one, and so has each worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._worker: dict[str, Any] | None = getattr(config, "workerinput", None)
        will_report = not self._worker and not options.is_listing(config.option)
        if will_report:  # before anything can fail
            clear_reports(options.given(config).get("report", []))
        chosen_vllm.follow(config, options.given(config).get("vllm", []))  # if a conftest has set it
        self._plan_file = options.plan_file(self._run_id())
        self.collection = Collection(config, request.read(config, self._plan_file.parent))
        self._reported_plan: Plan | None = None
        self._other_failures = OtherFailures()
        config.pluginmanager.register(self._other_failures)
        if options.runs_own_tests(config):
            config.args = []
        if will_report and self.collection.request.report:
            folder.require_writable(self.collection.request.report)

    def _run_id(self) -> str:
        if self._worker:
            return str(self._worker["testrunuid"])
        run_id = uuid.uuid4().hex
        if "serve" in options.given(self._config) and getattr(self._config.option, "testrunuid", "") is None:
            self._config.option.testrunuid = run_id  # xdist's workers then find the server that read the line
        return run_id

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if deployment := self.collection.request.deployment:
            serve.hand_to_worker(node, deployment)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.collection.arrange(session)
        plan = self.collection.plan
        if plan.problem and not self._worker:
            raise pytest.UsageError(f"kvguard: {plan.problem}")
        if options.is_listing(self._config.option) or not self._is_wanted(plan):
            return
        self._plan_file.parent.mkdir(mode=0o700, exist_ok=True)
        owner = os.getppid() if self._worker else os.getpid()
        self._runtime = Runtime(
            self._plan_file.parent, self.collection.request.settings, owner, UserTerminal(self._config)
        )
        self.engines = Engines(self._config, self._runtime, self.collection)
        self.trials = Trials(self._runtime, plan)
        self._config.pluginmanager.register(self.engines)
        self._config.pluginmanager.register(self.trials)
        self._config.add_cleanup(self._close_engines)
        if self._worker:
            files.write_atomically(self._plan_file, plan.model_dump_json())
        else:
            self._start_reporting(plan)
        self.engines.warm_up()

    def _is_wanted(self, plan: Plan) -> bool:
        """Whether this run has kvguard's tests in it, or was meant to."""
        return bool(plan.tests or plan.problem or options.is_any_given(self._config))

    def adopt_workers_plan(self, node: Any) -> None:
        if self._reported_plan:
            return
        from pytest_kvguard.session import scheduling

        self._plan_file = options.plan_file(node.workerinput["testrunuid"])
        self._config.add_cleanup(lambda: self._remove_run(Servers(self._plan_file.parent, os.getpid())))
        plan = Plan.model_validate_json(self._plan_file.read_text(encoding="utf-8"))
        if plan.problem:
            raise pytest.UsageError(f"kvguard: {plan.problem}")
        scheduling.install(self._config, plan)
        self._start_reporting(plan)

    def _start_reporting(self, plan: Plan) -> None:
        self._reported_plan = plan
        results = Results(self._config, self.collection.request, plan, self._other_failures)
        self._config.pluginmanager.register(results)
        signals.interrupt_on_termination(self._config)

    def _close_engines(self) -> None:
        self.trials.close()
        self.engines.close()
        if not self._worker:
            self._remove_run(self._runtime.servers)

    def _remove_run(self, servers: Servers) -> None:
        servers.stop()
        shutil.rmtree(self._plan_file.parent, ignore_errors=True)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        plan, deployment = self._reported_plan, self.collection.request.deployment
        if deployment and self._config.option.collectonly:
            terminalreporter.section("kvguard")
            terminal.deployment(terminalreporter, deployment)
        if plan is None or plan.tests:
            return
        if plan.collected:
            hint = f"kvguard collected {plan.collected:,} cases, but the selection or the shard left none."
        else:
            hint = options.CHECKED_NOTHING
        terminalreporter.write_line(hint, yellow=True)
