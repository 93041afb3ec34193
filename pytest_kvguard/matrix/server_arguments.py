"""The arguments of `vllm serve`, read without importing vLLM. None is dropped but those in HTTP_ONLY."""

import ast
import difflib
import functools
import json
import re
import shlex
from typing import Any

from pytest_kvguard.support import files, installation

# They reach neither the engine nor the text of a request that offers no tools.
HTTP_ONLY = {
    "host": "str",
    "port": "int",
    "served_model_name": "list[str]",
    "uvicorn_log_level": "str",
    "disable_uvicorn_access_log": "bool",
    "enable_log_requests": "bool",
    "enable_log_outputs": "bool",
    "max_log_len": "int",
    "enable_auto_tool_choice": "bool",
    "tool_call_parser": "str",
}
# The arguments that are axes of a case.
AXES = {
    "attention_backend": "backend",
    "block_size": "block_size",
    "tensor_parallel_size": "tensor_parallel",
    "kv_cache_dtype": "kv_cache_dtype",
    "enforce_eager": "eager",
}
# These shape chat requests, and are no engine arguments either.
CHAT_ONLY = {
    "default_chat_template_kwargs": "dict",
    "chat_template": "str",
    "chat_template_content_format": "str",
}
_SHORT_FLAGS = {
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def parse(command_line: str) -> dict[str, Any]:
    """Values by the names of vLLM's EngineArgs, and of CHAT_ONLY. Raises ValueError."""
    types = {**_engine_types(), **HTTP_ONLY, **CHAT_ONLY}
    arguments: dict[str, Any] = {}
    tables: dict[str, dict[str, Any]] = {}
    for flag, words in _flags(shlex.split(command_line)):
        head, *keys = flag.split(".")
        name, is_on = _resolve(head, types)
        try:
            if keys:
                _set_in_table(tables.setdefault(name, {}), keys, _only(words))
            else:
                arguments[name] = _value(words, types[name], is_on)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{flag}: {error}") from None
    # As in vLLM, dotted flags replace a table that was also given whole.
    return {name: value for name, value in (arguments | tables).items() if name not in HTTP_ONLY}


@functools.cache
def _engine_types() -> dict[str, str]:
    """The installed vLLM's engine arguments, with their annotations."""
    source = files.read_text(installation.vllm_folder() / "engine/arg_utils.py")
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    return {
        ast.unparse(line.target): ast.unparse(line.annotation).strip("'")
        for node in classes
        if node.name == "EngineArgs"
        for line in node.body
        if isinstance(line, ast.AnnAssign)
    }


def _flags(words: list[str]) -> list[tuple[str, list[str]]]:
    """Each flag, with the words that follow it."""
    flags: list[tuple[str, list[str]]] = []
    for word in words:
        if level := re.fullmatch(r"-O=?(\d?)", word):
            flags.append(("--optimization-level", [level[1]] if level[1] else []))
        elif re.match(r"--?[A-Za-z]", word):
            flag, has_value, value = word.partition("=")
            flags.append((flag, [value] if has_value else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            raise ValueError(f"{word!r} follows no flag")
    return flags


def _resolve(flag: str, types: dict[str, str]) -> tuple[str, bool]:
    """The argument that a flag sets, and whether the flag switches it on rather than off."""
    name = _SHORT_FLAGS.get(flag, flag).removeprefix("--").replace("-", "_")
    if name in types:
        return name, True
    for prefix, opposite in (("no_", ""), ("disable_", "enable_"), ("enable_", "disable_")):
        switch = opposite + name.removeprefix(prefix)
        if name.startswith(prefix) and types.get(switch, "").startswith("bool"):
            return switch, False
    close = difflib.get_close_matches(name, types, n=1, cutoff=0.8)
    remedy = f"did you mean --{close[0].replace('_', '-')}?" if close else "remove it or write it in full"
    raise ValueError(f"{flag} is not an engine argument of vLLM {installation.version('vllm')}; {remedy}")


def _value(words: list[str], annotation: str, is_on: bool) -> Any:
    kinds = [kind.strip() for kind in re.sub(r"\[.*\]", "", annotation).split("|")]
    if "bool" in kinds and not words:
        return is_on
    if "bool" in kinds and "str" not in kinds:
        raise ValueError(f"it takes no value, but has {words[0]!r}")
    if words and ("list" in kinds or "set" in kinds):
        return [_item(word, annotation.startswith("list[int")) for word in words]
    word = _only(words)
    if word in ("None", "") and "None" in kinds:
        return None
    if "int" in kinds:
        return -1 if word == "auto" else _whole_number(word)
    if "float" in kinds:
        return float(word)
    if word.lstrip().startswith("{"):
        return json.loads(word)
    if kinds[0] == "dict" or kinds[0].endswith("Config"):
        raise ValueError(f"it takes a JSON object, not {word!r}")
    return _item(word, is_numeric="str" not in kinds)


def _item(word: str, is_numeric: bool) -> int | str:
    return int(word) if is_numeric and word.isdecimal() else word


def _only(words: list[str]) -> str:
    if len(words) != 1:
        raise ValueError(f"it takes one value, not {len(words)}")
    return words[0]


def _whole_number(word: str) -> int:
    if sized := re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?)([kmgtKMGT])", word):
        return int(float(sized[1]) * _UNITS[sized[2]])
    if not re.fullmatch(r"-?[0-9]{1,20}", word):
        raise ValueError(f"it takes a whole number, not {word!r}")
    return int(word)


def _set_in_table(table: dict[str, Any], keys: list[str], word: str) -> None:
    *path, last = keys
    for key in path:
        if not isinstance(table.get(key), dict):
            table[key] = {}
        table = table[key]
    if last.endswith("+"):
        earlier = table.get(last[:-1])
        table[last[:-1]] = (earlier if isinstance(earlier, list) else []) + word.split(",")
    else:
        table[last] = _untyped(word)


def _untyped(word: str) -> Any:
    for read in (json.loads, _whole_number):
        try:
            return read(word)
        except ValueError:
            continue
    return word
