"""The child process on either side. It makes a trial's call, and says what came of it."""

import pkgutil
import traceback
from collections.abc import Callable
from typing import Any

import torch

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.inside.conformance.lab import Lab
from pytest_kvguard.support.raised import Raised
from pytest_kvguard.support.trial_results import Result


def _device_works() -> bool:
    """After a fault, every CUDA call in the process fails."""
    try:
        torch.cuda.synchronize()
        return bool(torch.ones(1, device="cuda").item())
    except RuntimeError:
        return False


class Service:
    def __init__(self, _beat: Callable[[], None]) -> None:
        self._is_virtual = True

    def require_real(self, capability: tuple[int, int]) -> None:
        if not torch.cuda.is_available():
            raise SetupError(f"torch {torch.__version__} cannot use this GPU. Install a CUDA build that can.")
        if (found := torch.cuda.get_device_capability()) != capability:
            raise SetupError(f"The leased GPU has compute capability {capability}, but torch sees {found}.")
        self._is_virtual = False

    def rehearse(self, hook: str) -> None:
        pkgutil.resolve_name(hook)()

    def run(self, call: str, settings: dict[str, Any], seed: int) -> tuple[Result, bool]:
        """The result, and whether this process can be used again."""
        lab = Lab(seed, self._is_virtual)
        try:
            function = pkgutil.resolve_name(f"pytest_kvguard.inside.conformance.calls.{call}")
            with torch.inference_mode():
                return Result("answered", function(lab, **settings)), True
        except Exception as error:
            traceback.print_exc()
            device_works = _device_works()
            return Result.of_exception(Raised.of(error), lab.kernel_raised, device_works), device_works
