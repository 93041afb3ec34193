"""Has vLLM read a `vllm serve` line. It builds no engine and no server."""

import argparse
import contextlib
import dataclasses
import enum
import io
import json
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import pydantic

from pytest_kvguard.domain.deployment import Judgement, Parsed
from pytest_kvguard.support.raised import Raised
from pytest_kvguard.support.services import Beat

# Whether these are valid depends on the files and the front end of the machine that serves.
_NOT_VALIDATED = ("chat_template", "grpc_port")
_REJECTIONS = ("ValueError", "AssertionError", "NotImplementedError", "VLLMClientError")


class ServeParser:
    def __init__(self, beat: Beat) -> None:
        self._beat = beat

    def parse(self, words: list[str]) -> Parsed | str:
        """What follows `vllm serve`. For a bad line it gives vLLM's message."""
        from vllm.engine.arg_utils import EngineArgs
        from vllm.entrypoints.cli.serve import ServeSubcommand
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        command, parser = ServeSubcommand(), FlexibleArgumentParser(prog="vllm")
        serve = command.subparser_init(parser.add_subparsers())
        printed = io.StringIO()
        try:
            with contextlib.redirect_stderr(printed):
                whole = parser.parse_args(["serve", *words])
            vars(whole).update(dict.fromkeys(_NOT_VALIDATED))
            command.validate(whole)
        except SystemExit:
            return (
                printed.getvalue().partition(": error: ")[2].strip()
                or "Nothing, since the line asks for help."
            )
        except Exception as error:  # vLLM rewrites the words before argparse sees them, and that may raise
            return f"{type(error).__name__}: {error}"

        given = _given(parser, serve, words)
        positional, named = given.pop("model_tag", None), given.pop("model", None)
        of_engine = {field.name for field in dataclasses.fields(EngineArgs)}
        return Parsed(
            model=positional or named,
            engine={name: value for name, value in given.items() if name in of_engine},
            server=tuple(name for name in given if name not in of_engine),
        )

    def judge(self, folder: str, arguments: dict[str, Any], variables: dict[str, str]) -> Judgement:
        """The arguments are blamed only if vLLM takes the config in `folder` without them."""
        with mock.patch.dict(os.environ, variables):
            error = _configure(folder, arguments)
        self._beat()
        if error is None:
            return Judgement()
        if Raised.of(error).is_a(*_REJECTIONS) and _configure(folder, {}) is None:
            return Judgement(refusal=_message(error))
        return Judgement(obstacle=_message(error).strip().partition("\n")[0])

    def knows_config(self, model_type: str) -> bool:
        """Whether such a config can be read without a repository's own code."""
        import transformers
        from vllm.transformers_utils import config

        return model_type in transformers.CONFIG_MAPPING or model_type in getattr(
            config, "_CONFIG_REGISTRY", ()
        )


def _message(error: Exception) -> str:
    if isinstance(error, pydantic.ValidationError):  # its own text ends in a dump of the whole config
        return "\n".join(_problem(each) for each in error.errors())
    return str(error) or repr(error)


def _problem(problem: Any) -> str:
    place, message = ".".join(map(str, problem["loc"])), str(problem["msg"]).removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


def _configure(folder: str, arguments: dict[str, Any]) -> Exception | None:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    own = {"model": folder, "skip_tokenizer_init": True, "trust_remote_code": False}
    # The deployment's GPUs are not this machine's.
    with mock.patch.object(type(current_platform), "device_count", return_value=1 << 16, create=True):
        try:
            EngineArgs(**arguments | own).create_engine_config(UsageContext.OPENAI_API_SERVER)
        except Exception as error:
            return error
    return None


def _given(parser: Any, serve: argparse.ArgumentParser, words: list[str]) -> dict[str, Any]:
    """Parses again with no defaults, since a value that equals its default was asked for all the same."""
    texts: dict[str, str] = {}

    def remembering(name: str, convert: Callable[[str], Any]) -> Callable[[str], Any]:
        def converted(text: str) -> Any:
            texts[name] = text
            return convert(text)

        return converted

    for action in serve._actions:
        if action.option_strings:
            action.default = argparse.SUPPRESS
        if callable(action.type):
            action.type = remembering(action.dest, action.type)
    serve._defaults.clear()
    found = vars(parser.parse_args(["serve", *words]))
    return {name: _plain(value, texts.get(name, "")) for name, value in found.items()}


def _plain(value: Any, text: str) -> Any:
    """A config object is full of defaults by now, so it is read again from its text."""
    from vllm.engine import arg_utils

    if dataclasses.is_dataclass(value):
        return json.loads(getattr(arg_utils, "_expand_json_human_readable_numbers", str)(text))
    if isinstance(value, enum.Enum):
        return text
    return json.loads(json.dumps(value, default=str))
