"""Turns --kvguard-serve into a deployment. vLLM reads the line in a child, once for the whole run."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import yaml

from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.deployment import Deployment, Parsed
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.engine.child import Child, ChildLostError, ChildRaisedError, Deadline
from pytest_kvguard.engine.diagnosis import machine
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.matrix.deployment import Translation, line, model
from pytest_kvguard.matrix.deployment.line import Line
from pytest_kvguard.support import files, installation, services
from pytest_kvguard.support.services import ParserCalls

# kvguard's own tests put a parser here that they share.
PARSER = pytest.StashKey[ParserCalls]()
_SILENT_SECONDS = 120
_WORKER_INPUT = "kvguard_deployment"


def hand_to_worker(node: Any, deployment: Deployment) -> None:
    node.workerinput[_WORKER_INPUT] = deployment.model_dump_json()


def from_controller(config: pytest.Config) -> Deployment | None:
    """Under xdist, so that every worker has the same case."""
    text = getattr(config, "workerinput", {}).get(_WORKER_INPUT)
    return Deployment.model_validate_json(text) if text else None


def read(
    config: pytest.Config,
    folder: Path,
    typed: Line,
    overrides: dict[str, list[Any]],
    settings: RunSettings,
    as_written: bool,
) -> Deployment:
    """`folder` is the run's, so that the engines fork from the server that has imported vLLM for this."""
    if len(overrides.get("model", [])) > 1:
        raise SetupError("A line serves one model, so give --kvguard-model only one.")
    supplied = overrides.get("model", [None])[0]
    gpus = overrides.get("gpu", ["local" if as_written else "h100"])
    runtime, plain_case = Runtime(folder, settings), Case(gpu=gpus[0])
    placement = runtime.place(plain_case)
    folder.mkdir(mode=0o700, exist_ok=True)
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    config.add_cleanup(runtime.servers.stop)
    words = _words(typed, supplied, folder)

    shared = config.stash.get(PARSER, None)
    own = start_parser(runtime, plain_case, placement.virtual)
    with contextlib.nullcontext(shared) if shared else own as parser:
        parsed = _parse(parser, words)
        served = model.find(parsed.model, parsed.engine, supplied, is_twin=not as_written)
        translation = Translation(parsed, typed.variables, served)
        # Scaling would mend a line that vLLM refuses at its real sizes.
        files.write_atomically(folder / "served" / "config.json", json.dumps(served.config))
        judgement = parser.judge(str(folder / "served"), translation.unscaled(), translation.env)
        if judgement.refusal:
            what = f"{served.source} with these arguments ({placement.description})"
            raise _refused(judgement.refusal, what)
        needs_own_code = not parser.knows_config(str(served.config.get("model_type")))
    deployment = translation.finish(needs_own_code, placement.virtual, replaced=overrides.keys())
    deployment.table["gpu"] = gpus
    deployment.unjudged = judgement.obstacle
    return deployment


def _words(typed: Line, supplied: str | None, folder: Path) -> list[str]:
    """vLLM gets a copy of the YAML file that it can read whatever the locale."""
    path = typed.config_file
    if path is None:
        return typed.words
    try:
        content = yaml.safe_load(files.read_text(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not content or not isinstance(content, dict):
        raise SetupError(f"{path} holds no arguments of vllm serve. It needs keys, such as model.")
    _require_small(content, path)
    if supplied:  # vLLM insists on one, and a model on the line comes before it
        content.setdefault("model", supplied)
    copy = folder / f"serve{path.suffix.lower()}"
    files.write_atomically(copy, yaml.safe_dump(content, sort_keys=False))
    return typed.words_with_config(copy)


def _require_small(content: Any, path: Path) -> None:
    """An alias can make a short file stand for an endless one."""
    waiting = [content]
    for _ in range(files.MEBIBYTE):
        if not waiting:
            return
        value = waiting.pop()
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
    raise SetupError(f"{path} has aliases that stand for over a million values. Write it out.")


@contextlib.contextmanager
def start_parser(runtime: Runtime, case: Case, is_virtual: bool) -> Iterator[ParserCalls]:
    """It forks from the server that `case` would."""
    server = runtime.server_for(case, is_virtual)
    try:
        child = Child(runtime.servers, server, services.PARSER, {}, runtime.folder / "parser.log")
        with contextlib.closing(child):
            yield child.service(Deadline(_SILENT_SECONDS, starting=True))
    except OSError as error:
        raise machine.of_own_error(error) from None
    except ChildRaisedError as error:
        cause = machine.of_exception(error.raised)
        raise cause or SetupError(f"vLLM's parser does not work here: {error.raised.summary}") from None
    except ChildLostError as error:
        raise SetupError(f"vLLM's parser {error}.") from None


def _parse(parser: ParserCalls, words: list[str]) -> Parsed:
    parsed = parser.parse(words)
    if isinstance(parsed, str):
        raise _refused(parsed, "this line")
    if "config" in parsed.server:
        raise SetupError(f"vLLM would not read that file. Write {line.CONFIG} FILE, in full and with no '='.")
    return parsed


def _refused(message: str, what: str) -> SetupError:
    return SetupError(f"vLLM {installation.version('vllm')} refuses {what}. It says:\n{message}")
