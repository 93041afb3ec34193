"""What all the cases of one run share: its settings, fork servers and reference process."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from pytest_kvguard import virtual_gpu
from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.engine import Rounding
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.schedule import Completion, Logprobs
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.engine import devices, launch, leases
from pytest_kvguard.engine.child import Child, ChildLostError, ChildRaisedError, Deadline
from pytest_kvguard.engine.console import Terminal
from pytest_kvguard.engine.diagnosis import machine
from pytest_kvguard.engine.servers import SYNC_CHECK, Servers, ServerSpec
from pytest_kvguard.matrix.axes import gpu
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.models import generated, store, twins
from pytest_kvguard.models.twins import source, vision
from pytest_kvguard.support import services

Answer = TypeVar("Answer")

_WARM = "pytest_kvguard.inside.warm"
_REFERENCE_SERVER = ServerSpec(
    preload=(f"{_WARM}:references",),
    environment=(
        *launch.PRIVATE.items(),
        *virtual_gpu.KEEP_FREED_MEMORY.items(),
        ("CUDA_VISIBLE_DEVICES", ""),
        ("OMP_NUM_THREADS", "1"),
        ("OPENBLAS_NUM_THREADS", "1"),
    ),
)
_REFERENCE_SECONDS = 1800


class Runtime:
    """One for each process that runs tests. Those of one run share its folder."""

    def __init__(
        self, folder: Path, settings: RunSettings, owner: int | None = None, terminal: Terminal | None = None
    ) -> None:
        self.folder, self.settings, self.terminal = folder, settings, terminal
        self.servers = Servers(folder, owner or os.getpid())
        self._reference: Child[services.ReferenceCalls] | None = None
        self._residents: set[int] = set()

    @functools.cached_property
    def _gpus(self) -> list[devices.Gpu]:
        return devices.visible_gpus()

    def place(self, case: Case) -> devices.Placement:
        device = self.settings.device  # a tool changes it from one engine to the next
        return devices.place(case, device, [] if device == "virtual" else self._gpus)

    @contextlib.contextmanager
    def lease(
        self, placement: devices.Placement, count: int, memory_seconds: float = leases.MEMORY_SECONDS
    ) -> Iterator[dict[str, str]]:
        """Gives the variables that point a child at its GPUs. A run waits for a stranger only once."""
        gave_up = self.folder / f"gave-up-on-{count}-from-{placement.candidates[0].uuid}"
        patience = 0 if gave_up.exists() else memory_seconds
        with contextlib.ExitStack() as stack:
            try:
                gpus = stack.enter_context(
                    leases.lease(
                        placement.candidates, count, memory_seconds=patience, residents=self._residents
                    )
                )
            except leases.GpuInUseError:
                gave_up.touch()
                raise
            gave_up.unlink(missing_ok=True)
            yield devices.environment(gpus)

    def server_for(self, case: Case, virtual: bool) -> ServerSpec:
        if not virtual:  # importing FlashInfer initialises CUDA, which does not survive a fork
            return ServerSpec(environment=tuple(launch.PRIVATE.items()))
        graphs = virtual_gpu.graph_variables(launch.breaks_graphs(case.spec))
        environment = {**launch.PRIVATE, **graphs, **case.spec.env, **virtual_gpu.ENVIRONMENT}
        environment.pop(SYNC_CHECK, None)  # vLLM reads it on import, and here there is no device to wait for
        return ServerSpec(
            gpu.capability(case.spec.gpu), (f"{_WARM}:engines",), tuple(sorted(environment.items()))
        )

    def warm_up(self, specs: list[ServerSpec], reference: bool) -> None:
        """Lets the servers that will be needed first import side by side."""
        first = list(dict.fromkeys(specs))[:2]
        if reference:
            first.append(_REFERENCE_SERVER)
        for spec in first:
            with contextlib.suppress(OSError):  # the case that needs it will say so
                self.servers.connect(spec).close()

    def prepare_model(self, spec: EngineSpec) -> None:
        """Builds a twin, unless the cache has it."""
        model = store.served_model(spec)
        if not model.is_twin:
            return
        if model.is_sent_images(spec.engine) and not vision.family_of(model.twin_of):
            raise SetupError(
                f"kvguard cannot make images for {spec.model}, only for twins of "
                f"{', '.join(vision.FAMILIES)}. Leave out language_model_only."
            )

        def build(folder: Path) -> None:
            failure = f"{spec.model} cannot be twinned"
            asked = (model.twin_of, str(folder), model.queries_per_kv_head)
            if reason := self._ask(lambda service: service.build_twin(*asked), failure):
                raise SetupError(f"{failure}: {reason}. Name the model itself, on a real GPU.")

        generated.make_twin(model, build)
        if spec.engine.get("trust_remote_code") and (real := twins.source_of(spec.model)):
            source.copy_code(real, generated.twin_folder(model))

    def reference(
        self,
        model: Path,
        completions: list[Completion],
        dtype: str = "float32",
        rounding: Rounding | None = None,
    ) -> list[Logprobs]:
        failure = 'The transformers reference failed. Set reference = "cold-prefill" to do without it'
        return self._ask(lambda service: service.score(str(model), completions, dtype, rounding), failure)

    def _ask(self, call: Callable[[services.ReferenceCalls], Answer], failure: str) -> Answer:
        try:
            self._reference = self._reference or Child(
                self.servers, _REFERENCE_SERVER, services.REFERENCE, {}, self.folder / "reference.log"
            )
            return call(self._reference.service(Deadline(_REFERENCE_SECONDS)))
        except OSError as error:
            raise machine.of_own_error(error) from None
        except (ChildLostError, ChildRaisedError) as error:
            self.close()
            if isinstance(error, ChildRaisedError):
                cause = machine.of_exception(error.raised)
            else:
                cause = None if error.hung else machine.of_status(error.status)
            raise cause or SetupError(f"{failure}.\n{str(error)[-2000:]}") from None

    def close(self) -> None:
        if self._reference:
            self._reference.close()
            self._reference = None
