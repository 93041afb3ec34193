"""The command line."""

import argparse
import os
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pytest

SESSION_PLUGIN = "kvguard-session"
AXES = ("model", "gpu", "backend", "block_size", "length", "tensor_parallel", "scale")
CHOOSE_CASES = frozenset({"suite", "serve", "replay", *AXES})
AS_WRITTEN = "--kvguard-serve-as-written"
PDB = "--kvguard-pdb"
CHECKED_NOTHING = (
    "kvguard checked nothing: no collected test uses its fixtures. To run a suite, "
    "pass --kvguard-suite smoke and no paths."
)
# Repeats of these add up. Any other option takes one value.
REPEATABLE = (*AXES, "suite", "waive", "case", "workload")
# pytest's options that list something, and run no test.
_LISTINGS = (
    "collectonly",
    "help",
    "version",
    "markers",
    "showfixtures",
    "show_fixtures_per_test",
    "cacheshow",
)

_OPTIONS = {
    "suite": (
        "NAME|FILE",
        "a shipped suite (smoke, pull-request, regressions, gsm8k, conformance, h100-quick, b200-quick, "
        "h100, b200, nightly, fuzz), a TOML file, or one of vLLM's GSM8K configs or lists of them",
    ),
    "serve": ("'MODEL ARGS'|FILE", "check a vllm serve line, or its YAML file, on the model's twin"),
    "model": ("LIST", "a tiny model such as tiny-gqa or tiny-mla, a hub name or a folder"),
    "gpu": ("LIST", "h100, b200, b300, a compute capability such as 12.0, or local"),
    "backend": ("LIST", "vLLM's names for attention backends, or auto"),
    "block_size": ("LIST", "numbers, or auto"),
    "length": ("LIST", "full, reduced, autofit or refit; reduced:1088 names a size"),
    "tensor_parallel": ("LIST", "the number of GPUs that share each engine: 1, 2, 4 or 8"),
    "scale": ("LIST", "small, or production for steps of thousands of tokens and over a hundred requests"),
    "waive": ("LIST", "subjects that may go unexamined, such as workload:preemption"),
    "case": ("ID", "only this case"),
    "workload": ("LIST", "only these general workloads, such as prefix-hits"),
    "vllm": ("DIR|installed", "check this checkout's Python, over the installed vLLM's compiled files"),
    "device": ("auto|real|virtual", "auto takes a real GPU where one matches; real never falls back"),
    "fault": ("NAME[@RANK]", "put a known bug back, such as block-size-mismatch"),
    "gsm8k_data": ("DIR", "a folder with train.jsonl and test.jsonl, in place of the hub's openai/gsm8k"),
    "report": ("DIR", "write report.json, .md, .html and .xml, and each case's snapshots and log"),
    "shard": ("K/N", "run the Kth of N parts, from 1"),
    "baselines": ("DIR", "gate GSM8K on the baselines in this folder (default: any in ./kvguard-baselines)"),
    "seed": ("N", "the seed of the workloads and the fuzzer (default: 0)"),
    "timeout": ("SECONDS", "how long an engine may go without progress"),
    "replay": ("FILE", "replay a schedule that the fuzzer saved"),
}
WITH_VALUES = tuple(_OPTIONS)


def flag(name: str) -> str:
    return f"--kvguard-{name.replace('_', '-')}"


def add(parser: pytest.Parser) -> None:
    group = parser.getgroup("kvguard", "KV-cache checks for vLLM")
    for name, (metavar, help_text) in _OPTIONS.items():
        group.addoption(flag(name), metavar=metavar, help=help_text)
    group.addoption(
        "--kvguard-update-baselines",
        action="store_true",
        default=None,
        help="record baselines from the cases that pass",
    )
    group.addoption(PDB, action="store_true", default=None, help="stop inside the engine at each finding")
    group.addoption(
        AS_WRITTEN,
        action="store_true",
        default=None,
        help="run --kvguard-serve on the model itself, at its own sizes, on this machine's GPUs",
    )


def given(config: pytest.Config) -> dict[str, list[str]]:
    """The values of each option that was given. pytest itself keeps only the last."""
    last_values = {name: config.getoption(flag(name)) for name in _OPTIONS}
    if all(value is None for value in last_values.values()):
        return {}
    all_typed, values = typed(config), {}
    for name, last in last_values.items():
        if last in all_typed.get(name, []):
            values[name] = all_typed[name]
        elif last is not None:  # a conftest has set it
            values[name] = [str(last)]
    return values


def typed(config: pytest.Config) -> dict[str, list[str]]:
    """The options as they were typed, even if pytest could not parse the rest.

    The ini file's addopts, PYTEST_ADDOPTS and the command line each replace the values of those before
    them. Only waivers add up across them.
    """
    sources = [
        config.getini("addopts"),
        shlex.split(os.environ.get("PYTEST_ADDOPTS", "")),
        config.invocation_params.args,
    ]
    values: dict[str, list[str]] = {}
    for words in sources:
        for name, found in _options_among(words).items():
            earlier = values.get(name, []) if name == "waive" else []
            values[name] = list(dict.fromkeys(earlier + found))
    return values


def _options_among(words: Sequence[object]) -> dict[str, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, fromfile_prefix_chars="@")
    for name in _OPTIONS:
        parser.add_argument(flag(name), dest=name, action="append", nargs="?", const="")
    found, _ = parser.parse_known_args([str(word) for word in words])
    return {name: values for name, values in vars(found).items() if values}


def is_listing(parsed: argparse.Namespace) -> bool:
    """Whether pytest was asked only to list something, which leaves an earlier report alone."""
    return any(getattr(parsed, name, None) for name in _LISTINGS)


def is_any_given(config: pytest.Config) -> bool:
    return bool(given(config)) or any(map(config.getoption, ("--kvguard-update-baselines", AS_WRITTEN, PDB)))


def has_paths(config: pytest.Config) -> bool:
    return bool(config.getoption("file_or_dir", None))  # --help ends the parsing before it is set


def runs_own_tests(config: pytest.Config) -> bool:
    """Whether a matrix was asked for with no paths, so that only kvguard's tests are collected."""
    return not has_paths(config) and bool(given(config).keys() & CHOOSE_CASES)


def is_named(config: pytest.Config) -> bool:
    return "kvguard" in [name.strip() for name in config.getoption("plugins") or ()]


def is_active(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin(SESSION_PLUGIN)


def plan_file(run_id: str) -> Path:
    """Inside the folder that all the processes of one run share."""
    return Path(tempfile.gettempdir(), f"kvguard-{run_id}", "plan.json")
