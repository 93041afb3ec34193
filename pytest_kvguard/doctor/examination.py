"""Goes through every need, so that one answer names all that is lacking."""

from collections.abc import Sequence

from pytest_kvguard.conformance import site
from pytest_kvguard.conformance.trial import TrialCase
from pytest_kvguard.doctor import gpus, startable, storage, toolchain
from pytest_kvguard.doctor.need import Need
from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.support import installation


def examine(
    cases: list[Case], settings: RunSettings, trials: Sequence[TrialCase], patience: float
) -> list[Need]:
    try:
        sites = {gpu: site.find(gpu, settings.device) for gpu in {trial.gpu for trial in trials}}
    except SetupError as error:
        return [Need("GPU", "lacking", str(error))]
    on_real_gpus = [trial for trial in trials if not sites[trial.gpu].placement.virtual]
    cases = [*cases, *(trial.with_the_same_needs() for trial in on_real_gpus)]
    placed, gpu_needs = gpus.place(cases, settings.device, patience)
    surveys, model_needs = storage.survey_models(list(dict.fromkeys(case.spec.model for case, _ in placed)))
    needs = [
        *gpu_needs,
        *startable.parallelism(placed),
        *startable.connectors(placed),
        *gpus.memory(placed, surveys),
        *toolchain.needs(placed, surveys),
        *storage.disk(placed, surveys),
        *model_needs,
        *storage.model_files(placed, surveys),
        *storage.data(placed, settings.gsm8k_data),
    ]
    return list(dict.fromkeys(needs))


def describe_machine() -> dict[str, str]:
    """What decides which kernels an engine gets, for a report."""
    nvcc = toolchain.find_nvcc()
    packages = {name: installation.version(name) for name in ("flashinfer-cubin", "flashinfer-jit-cache")}
    return {
        "driver": gpus.driver_version() or "none",
        "nvcc": str(nvcc.version) if nvcc else "none",
        **{name: "none" if version == "unknown" else version for name, version in packages.items()},
    }
