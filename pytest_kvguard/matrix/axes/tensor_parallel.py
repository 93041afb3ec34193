"""How many GPUs share each layer."""

from pytest_kvguard.domain.engine import Built
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.matrix.axes.axis import Axis, one_of


def _verify(spec: EngineSpec, built: Built) -> str | None:
    size = built.resolved.config["parallel_config.tensor_parallel_size"]
    if size != spec.tensor_parallel:
        return f"Tensor parallelism of {spec.tensor_parallel} was asked for, but vLLM has {size}."
    asked, seen = spec.ranks, len(built.snapshot.ranks)
    if seen != asked:
        raise SetupError(f"The probe saw {seen} of {asked} ranks. Its snapshots need a local executor.")
    return None


AXIS = Axis(
    name="tensor_parallel",
    default=1,
    parse=one_of(1, 2, 4, 8),
    label=lambda size: f"tp{size}",
    arguments=lambda size: {"tensor_parallel_size": size},
    owns=("tensor_parallel_size",),
    verify=_verify,
)
