"""What a plugin's builder declares in `kvguard_geometry`."""

from types import SimpleNamespace

import pytest
import torch

from pytest_kvguard.inside.probe.declarations import Declarations


@pytest.mark.parametrize(("holds", "size"), [("rows", 2), ("columns", 5), ("whole-rows", 5), ("pages", 10)])
def test_a_buffer_is_measured_along_what_its_meaning_names(holds, size):
    builder = SimpleNamespace(kvguard_geometry={"ids": holds}, ids=torch.zeros(2, 5))
    assert Declarations(builder).buffers() == {"ids": (holds, size)}
