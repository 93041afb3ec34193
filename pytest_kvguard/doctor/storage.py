"""The models, the data, and room on disk for them."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_kvguard.accuracy import dataset, prompts
from pytest_kvguard.doctor.gpus import Placed
from pytest_kvguard.doctor.need import Need, gibibytes
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.models import families, store
from pytest_kvguard.models.store import Survey
from pytest_kvguard.support import installation
from pytest_kvguard.support.files import MEBIBYTE

_LOGS_BYTES = _TINY_MODELS_BYTES = 64 * MEBIBYTE
_BUILDS_BYTES = 1024 * MEBIBYTE  # an allowance for compiled graphs and kernels


def survey_models(models: list[str]) -> tuple[dict[str, Survey], list[Need]]:
    surveys, needs = {}, []
    for model in models:
        try:
            surveys[model] = store.survey(model)
        except SetupError as error:
            needs.append(Need("models", "lacking", str(error)))
    if surveys:
        needs.append(Need("models", "ok", ", ".join(_status(*pair) for pair in surveys.items())))
    return surveys, needs


def _status(model: str, survey: Survey) -> str:
    return f"{model} ({gibibytes(survey.bytes_to_fetch)} to fetch)" if survey.bytes_to_fetch else model


def model_files(placed: Placed, surveys: dict[str, Survey]) -> Iterator[Need]:
    for case, _ in placed:
        if families.describe(case.spec.model).is_generated or case.spec.model not in surveys:
            continue
        survey = surveys[case.spec.model]
        if not survey.weight_bytes and "load_format" not in case.spec.engine:
            remedy = "Use a copy that has its *.safetensors, *.bin or *.pt files."
            yield Need("models", "lacking", f"{case.spec.model} has no weights. {remedy}")
        if not survey.has_tokenizer and "gsm8k" in case.ask.checks and "tokenizer" not in case.spec.engine:
            remedy = "Use a copy that has one, or name one in engine.tokenizer."
            yield Need(
                "models", "lacking", f"{case.spec.model} has no tokenizer, which GSM8K needs. {remedy}"
            )


def data(placed: Placed, own_folder: Path | None) -> list[Need]:
    """Fetched here, once, so that no engine is built only to find it missing."""
    asks = [case.ask.gsm8k for case, _ in placed if "gsm8k" in case.ask.checks]
    if not own_folder and not asks:
        return []
    try:
        rows = dataset.fetch(own_folder)
        for ask in asks:
            prompts.require_enough(ask, rows)
    except SetupError as error:
        return [Need("data", "lacking", str(error))]
    return [Need("data", "ok", f"GSM8K, in {own_folder or dataset.cache_folder()}")]


def disk(placed: Placed, surveys: dict[str, Survey]) -> Iterator[Need]:
    by_volume: dict[int, list[tuple[Path, int, str]]] = {}
    for folder, size, variable in _folders_to_fill(placed, surveys):
        existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
        if existing.is_dir() and os.access(existing, os.W_OK):
            by_volume.setdefault(existing.stat().st_dev, []).append((existing, size, variable))
        else:
            yield Need("disk", "lacking", f"Cannot write {folder}. Point {variable} at a writable folder.")
    for uses in by_volume.values():
        folders, sizes, variables = zip(*uses, strict=True)
        free = shutil.disk_usage(folders[0]).free
        text = f"{gibibytes(sum(sizes))} needed, {gibibytes(free)} free at {folders[0]}"
        if free < sum(sizes):
            yield Need("disk", "lacking", f"{text}. Make room, or move {' or '.join(variables)} elsewhere.")
        else:
            yield Need("disk", "ok", text)


def _folders_to_fill(placed: Placed, surveys: dict[str, Survey]) -> Iterator[tuple[Path, int, str]]:
    """Each with the bytes that it takes, and the variable that moves it."""
    if not placed:
        return
    yield Path(tempfile.gettempdir()), _LOGS_BYTES, "TMPDIR"
    if any(families.describe(model).is_generated for model in surveys):
        yield installation.cache_folder().absolute(), _TINY_MODELS_BYTES, "KVGUARD_CACHE"
    if to_fetch := sum(survey.bytes_to_fetch for survey in surveys.values()):
        from huggingface_hub import constants

        yield Path(constants.HF_HUB_CACHE).absolute(), to_fetch, "HF_HOME"
    if any(placement.candidates for _, placement in placed):
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm")
        builds = Path(os.environ.get("VLLM_CACHE_ROOT") or default)
        yield builds.expanduser().absolute(), _BUILDS_BYTES, "VLLM_CACHE_ROOT"
