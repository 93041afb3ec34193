from types import SimpleNamespace

import pytest

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.inside.workers import Workers


@pytest.mark.parametrize(
    ("words", "raised"),
    [("Method {method!r} is not implemented.", SetupError), ("no such kernel", NotImplementedError)],
)
def test_only_a_missing_method_is_blamed_on_the_probe(words, raised):
    def collective_rpc(method, args):
        raise NotImplementedError(words.format(method=method))

    llm = SimpleNamespace(llm_engine=SimpleNamespace(step=list), collective_rpc=collective_rpc)
    with pytest.raises(raised):
        Workers(llm).ready()
