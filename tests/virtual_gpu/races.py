"""Collects the races that the virtual GPU sees."""

import contextlib
from unittest import mock

import torch

from pytest_kvguard.domain.errors import HostRaceError


@contextlib.contextmanager
def races(kind=HostRaceError):
    found = []
    with mock.patch.object(kind, "__init__", lambda _error, message: found.append(message)):
        yield found
        torch.cuda.synchronize()
