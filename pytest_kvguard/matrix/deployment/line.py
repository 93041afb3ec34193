"""Splits what was typed after --kvguard-serve into variables and words, as a shell would."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from pytest_kvguard.domain.errors import SetupError

CONFIG = "--config"
_LONGEST = 1 << 16
_YAML = (".yaml", ".yml")
_SETTING = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"#.*|[0-9&]?[<>].*|[|&;]+|[^{]*[;&]")
_SECRET_FLAG = re.compile(r"--(api|hf)[-_](k|ke|key|t|to|tok|toke|token)")  # vLLM takes a flag's start
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/@\s\"']+@")
SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS?)(_|$)")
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
            f"{name}={shlex.quote(_HIDDEN if SECRET_VARIABLE.search(name.upper()) else value)}"
            for name, value in self.variables.items()
        ]
        is_secret = False
        for word in self.words:
            flag, equals, _ = word.partition("=")
            if word.startswith("-"):
                is_secret = bool(_SECRET_FLAG.fullmatch(flag))
                words.append(f"{flag}={_HIDDEN}" if is_secret and equals else shlex.quote(word))
            else:
                words.append(_HIDDEN if is_secret else shlex.quote(word))
        return _PASSWORD_IN_URL.sub(f"{_HIDDEN}@", " ".join(words))


def read(text: str) -> Line:
    if len(text) > _LONGEST:
        raise SetupError(f"The line is over the limit of {_LONGEST:,} characters. Use a YAML file.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    if text.lower().endswith(_YAML) and (len(text.split()) == 1 or _is_file(text)):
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
