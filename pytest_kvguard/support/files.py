"""Reading users' files, and writing ours."""

import json
import os
import uuid
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from pytest_kvguard.domain.errors import SetupError

Model = TypeVar("Model", bound=pydantic.BaseModel)
MEBIBYTE = 1 << 20


def expanded(name: str) -> Path:
    """`Path.expanduser` would raise for the home of a user who does not exist."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def read_text(path: Path, limit: int = MEBIBYTE) -> str:
    try:
        if path.stat().st_size > limit:
            raise SetupError(f"{path} is over the limit of {limit // MEBIBYTE} MiB for such a file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_object(path: Path, limit: int) -> dict[str, Any]:
    """One of a model's JSON files."""
    try:
        content = json.loads(read_text(path, limit))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}. Fetch or copy the model again.") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} does not hold a JSON object. Fetch or copy the model again.")
    return content


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old file or the new one, whenever the writer dies."""
    partial = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise SetupError(
            f"Cannot write {path}: {error.strerror}. Choose a folder you can write to."
        ) from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def parse(model: type[Model], data: Any, source: object) -> Model:
    """Validates decoded data, or JSON text, with a message that names each place at fault."""
    try:
        return model.model_validate_json(data) if isinstance(data, str) else model.model_validate(data)
    except pydantic.ValidationError as error:
        problems = [_describe(problem) for problem in error.errors()[:5]]
        raise SetupError(f"{source}: {'; '.join(problems)}") from None


def _describe(problem: Any) -> str:
    place = ".".join(str(part + 1 if isinstance(part, int) else part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return f"unknown key {place!r}; remove it or correct its spelling (keys are in lower case)"
    if place == "schema" and problem["type"] == "literal_error":
        if type(problem["input"]) is not int or problem["input"] < 1:
            return f"schema takes a whole number without quotes, such as 1, not {problem['input']!r}"
        return f"its format is schema {problem['input']!r}, which this kvguard cannot read; upgrade kvguard"
    message: str = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message
