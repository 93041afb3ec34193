"""A deployment made from engine arguments, and what became of them."""

from pytest_kvguard.domain.deployment import Parsed
from pytest_kvguard.matrix import expand
from pytest_kvguard.matrix.deployment import Translation, model
from pytest_kvguard.matrix.suite import MatrixTable


def deployed(name="tiny-gqa", /, variables=None, supplied=None, is_twin=True, needs_code=False, **engine):
    served = model.find(name, engine, supplied, is_twin)
    translation = Translation(Parsed(name, engine), variables or {}, served)
    return translation.finish(needs_code, is_virtual=True)


def spec_of(deployment):
    (case,) = expand.expand([MatrixTable(**deployment.table)])
    return case.spec


def fates(deployment):
    return {each.name: each.fate for each in deployment.decisions}
