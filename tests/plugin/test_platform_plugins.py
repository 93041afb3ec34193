"""A platform that a plugin registers is named where a GPU would be."""

import dataclasses

import pytest

from pytest_kvguard.engine import devices
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.matrix.case import Case


@pytest.fixture
def acme(pytester):
    record = pytester.mkdir("acme-1.0.dist-info")
    (record / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[vllm.platform_plugins]\nAcme = acme:register\n")
    pytester.syspathinsert()


@pytest.mark.usefixtures("acme")
@pytest.mark.parametrize(("taken", "rules"), [("Acme", []), (None, ["gpu-as-asked"])])
def test_a_platform_is_accepted_by_name_and_must_be_the_one_that_vllm_takes(faked, taken, rules):
    class OnPlatform(FakeEngine):
        def start(self):
            return dataclasses.replace(super().start(), platform_plugin=taken)

    ran = faked("--kvguard-gpu=acme", "-k", "geometry", engine=OnPlatform)
    assert [each["rule"] for each in ran.cases["acme-tiny-gqa-auto-bsauto-full"]["findings"]] == rules
    assert ran.status == len(rules)
    assert not devices.place(Case(gpu="acme"), "auto", []).virtual


def test_a_platform_that_is_not_installed_is_refused(faked):
    assert "unknown GPU 'acme'" in faked("--kvguard-gpu=acme").text
