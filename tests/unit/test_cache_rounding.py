"""How the reference rounds each format of cache."""

import re

import pytest
import torch

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.models import cache_rounding, precision
from pytest_kvguard.support import installation

VALUES = torch.linspace(-3, 3, 64)


def test_every_format_that_vllm_offers_is_known():
    source = (installation.vllm_folder() / "config/cache.py").read_text()
    offered = set(re.findall(r'"(\w+)"', source.partition("CacheDType = Literal[")[2].partition("]")[0]))
    assert "fp8" in offered
    for cache in offered - {"auto", *precision.PLAIN}:
        assert not cache_rounding.round_for(cache)(VALUES).equal(VALUES)


def test_fp8_inc_has_eight_bits():
    assert cache_rounding.round_for("fp8_inc")(VALUES).equal(cache_rounding.round_for("fp8")(VALUES))


def test_an_unknown_format_is_refused_by_name():
    with pytest.raises(SetupError, match="'fp12'"):
        cache_rounding.round_for("fp12")
