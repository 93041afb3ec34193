"""The cache of generated models."""

import pytest

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.models import drafters, families, store, weights
from pytest_kvguard.models.spec import ModelSpec


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("KVGUARD_CACHE", str(tmp_path))
    return store.folder("tiny-gqa")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("share_kept", [None, 0, 0.9])
def test_a_damaged_model_is_made_again(model, name, share_kept):
    whole = (model / name).read_bytes()
    if share_kept is None:
        (model / name).unlink()
    else:
        (model / name).write_bytes(whole[: int(share_kept * len(whole))])
    assert (store.folder("tiny-gqa") / name).read_bytes() == whole


def test_a_whole_model_is_left_alone(model):
    before = (model / "model.safetensors").stat().st_mtime_ns
    assert (store.folder("tiny-gqa") / "model.safetensors").stat().st_mtime_ns == before


def test_the_cache_is_named_if_the_model_cannot_be_made_again(model):
    (model / "model.safetensors").unlink()
    model.with_suffix(".draft").touch()
    with pytest.raises(SetupError, match="KVGUARD_CACHE"):
        store.folder("tiny-gqa")


@pytest.mark.parametrize("name", ["~/absent", "~nobody-at-all/absent", "./absent", "/absent"])
def test_a_path_is_not_looked_for_on_the_hub(monkeypatch, name):
    monkeypatch.setattr(store, "_survey_hub", pytest.fail)
    with pytest.raises(SetupError, match="Unknown model"):
        store.survey(name)


def test_a_folder_may_be_named_from_home(model, monkeypatch):
    monkeypatch.setenv("HOME", str(model.parent))
    assert store.survey(f"~/{model.name}").weight_bytes
    assert store.folder(f"~/{model.name}") == model.resolve()


@pytest.mark.parametrize(
    ("config", "has_state"),
    [
        ({"mamba_d_state": 16}, True),
        ({"linear_attn_config": {"head_dim": 128}}, True),
        ({"blocks": [{"ssm_state_size": 16}]}, True),
        ({"linear_attn_config": None}, False),
        ({"linear_silu": False}, True),
        ({"name": "mamba"}, False),
    ],
)
def test_only_a_key_that_is_set_tells_of_a_state(config, has_state):
    assert ModelSpec.tiny("model", config).has_state == has_state


@pytest.mark.parametrize(
    ("offered", "fetched"),
    [
        (["model.safetensors", "pytorch_model.bin"], ["model.safetensors"]),
        (["pytorch_model.bin"], ["pytorch_model.bin"]),
    ],
)
def test_a_hub_models_weights_are_fetched_in_one_format(tmp_path, monkeypatch, offered, fetched):
    def snapshot_download(_model, allow_patterns, ignore_patterns):
        for name in offered:
            if any((tmp_path / name).match(pattern) for pattern in allow_patterns):
                (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert [path.name for path in store.folder(f"acme/{tmp_path.name}").iterdir()] == fetched


@pytest.mark.parametrize("method", drafters.METHODS)
def test_a_generated_drafter_never_caches_its_targets_values(method):
    target = families.TINY["tiny-gqa"].config
    ours, theirs = (
        {
            values.tobytes()
            for name, values in each.items()
            if name.endswith(("k_proj.weight", "v_proj.weight"))
        }
        for each in (drafters.generate(drafters.describe(method, target).config), weights.generate(target))
    )
    assert ours
    assert ours.isdisjoint(theirs)
