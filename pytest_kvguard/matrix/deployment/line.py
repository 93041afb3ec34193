"""Splits what was typed after --kvguard-serve into variables and words, as a shell would."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_kvguard.domain.errors import SetupError

CONFIG = "--config"
_LONGEST = 1 << 16
_YAML = (".yaml", ".yml")
_SETTING = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"#.*|[0-9&]?[<>].*|[|&;]+|[^{]*[;&]")
_SECRET_FLAG = re.compile(r"--(api|hf)[-_](k|ke|key|t|to|tok|toke|token)")  # vLLM takes a flag's start
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/@\s\"']+@")
_SECRET_NAME = r"(?:\w*_)?(?:token|secret|password|credentials?|(?:api|access|secret)_key(?:_id)?)"
_SECRET_IN_TABLE = re.compile(rf'("{_SECRET_NAME}"\s*:\s*")(?:[^"\\]|\\.)*', re.IGNORECASE)
_HIDDEN = "hidden"


@dataclass(frozen=True)
class Line:
    variables: dict[str, str]
    words: list[str]  # those after `vllm serve`

    @property
    def config_file(self) -> Path | None:
        if CONFIG not in self.words[:-1]:
            return None
        return Path(self.words[self.words.index(CONFIG) + 1]).expanduser()

    def words_with_config(self, path: Path) -> list[str]:
        place = self.words.index(CONFIG) + 1
        return [*self.words[:place], str(path), *self.words[place + 1 :]]

    def without_secrets(self) -> str:
        """For a report. It gives the same case, since no secret reaches one."""
        words = [
            f"{name}={shlex.quote(_HIDDEN if is_secret(name) else value)}"
            for name, value in self.variables.items()
        ]
        follows_secret_flag = False
        for word in self.words:
            flag, equals, _ = word.partition("=")
            if word.startswith("-"):
                follows_secret_flag = bool(_SECRET_FLAG.fullmatch(flag)) or is_secret(flag.rpartition(".")[2])
                shown = f"{flag}={_HIDDEN}" if follows_secret_flag and equals else word
            else:
                shown = _HIDDEN if follows_secret_flag else word
            words.append(shlex.quote(_SECRET_IN_TABLE.sub(rf"\1{_HIDDEN}", shown)))
        return without_passwords(" ".join(words))


def without_passwords(text: str) -> str:
    return _PASSWORD_IN_URL.sub(f"{_HIDDEN}@", text)


def table_without_secrets(table: dict[str, Any]) -> dict[str, Any]:
    text = _SECRET_IN_TABLE.sub(rf"\1{_HIDDEN}", json.dumps(table, default=str))
    hidden: dict[str, Any] = json.loads(without_passwords(text))
    return hidden


def is_secret(name: str) -> bool:
    return bool(re.fullmatch(_SECRET_NAME, name, re.IGNORECASE))


def read(text: str) -> Line:
    if len(text) > _LONGEST:
        raise SetupError(f"The line is over the limit of {_LONGEST:,} characters. Use a YAML file.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    is_one_word = len(text.split()) == 1 and not text.startswith("-")
    if text.lower().endswith(_YAML) and (is_one_word or _is_file(text)):
        return Line({}, [CONFIG, text])
    text = re.sub(r"(?m)^[ \t]*#.*\n?", "", text)
    try:
        words = shlex.split(re.sub(r"\\[ \t]*(\n|$)", "", text))
    except ValueError as error:
        raise SetupError(f"The line cannot be split into words: {str(error).lower()}.") from None

    variables = {}
    if words[:1] == ["env"]:
        del words[0]
    while words and (setting := _SETTING.fullmatch(words[0])):
        variables[setting[1]] = setting[2]
        del words[0]
    if words[1:2] == ["serve"] and Path(words[0]).name == "vllm":
        del words[:2]
    for word in words:
        # An argument that takes a list would swallow these, and all that follows them.
        if _SHELL_SYNTAX.fullmatch(word):
            raise SetupError(f"The line holds {word!r}, which is for a shell. Give only the one command.")
    return Line(variables, words)


def _is_file(text: str) -> bool:
    try:
        return Path(text).expanduser().is_file()
    except (OSError, RuntimeError):  # too long for a path, or no such user
        return False
