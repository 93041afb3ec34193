"""Twins: small models with a real model's KV geometry, and seeded weights."""

from pytest_kvguard.domain.spec import TWIN


def source_of(model: str) -> str | None:
    """The hub name or folder that `twin:NAME` names. None for any other model."""
    return model[len(TWIN) :].strip() if model.lower().startswith(TWIN) else None
