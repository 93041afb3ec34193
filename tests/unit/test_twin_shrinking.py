"""From a real config to its twin's."""

import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.matrix import suite
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.models import families, precision, store
from pytest_kvguard.models.twins import manifest
from pytest_kvguard.models.twins.shrink import shrink
from pytest_kvguard.support import installation

REAL = {
    "model_type": "unheard_of",
    "architectures": ["UnheardOfForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 48,
    "vocab_size": 150_000,
    "max_position_embeddings": 131_072,
}


def twin_of(**changes):
    return shrink(REAL | changes, dict)


@given(
    kv_heads=st.sampled_from([1, 2, 4, 6, 8]),
    group=st.integers(1, 16),
    size=st.sampled_from([64, 80, 128, 256]),
    width=st.sampled_from([None, 2880, 5120]),
)
def test_heads_keep_their_size_and_their_grouping(kv_heads, group, size, width):
    heads = kv_heads * group
    stated = {"head_dim": size, "hidden_size": width} if width else {"hidden_size": heads * size}
    twin = twin_of(num_attention_heads=heads, num_key_value_heads=kv_heads, **stated)
    assert twin.get("head_dim", twin["hidden_size"] // twin["num_attention_heads"]) == size
    assert twin["num_key_value_heads"] == min(kv_heads, 2)
    assert twin["num_attention_heads"] == twin["num_key_value_heads"] * min(group, 4 if kv_heads == 1 else 2)


@given(st.lists(st.sampled_from(["full", "sliding", "linear"]), min_size=2, max_size=60))
def test_the_fewest_first_layers_that_hold_every_kind_are_kept(kinds):
    twin = twin_of(num_hidden_layers=len(kinds), layer_types=kinds)
    kept = twin["layer_types"]
    assert kept == kinds[: twin["num_hidden_layers"]]
    assert set(kept) == set(kinds)
    assert len(kept) == 2 or kept[-1] not in kept[:-1]


@given(period=st.integers(2, 6), cached=st.integers(1, 4), shared=st.integers(1, 4))
def test_each_kind_of_layer_lends_its_cache_and_borrows_one(period, cached, shared):
    kinds = (["sliding"] * (period - 1) + ["full"]) * (cached + shared)
    twin = twin_of(num_hidden_layers=len(kinds), layer_types=kinds, num_kv_shared_layers=period * shared)
    assert (twin["layer_types"], twin["num_kv_shared_layers"]) == (kinds[: 2 * period], period)


def test_a_pattern_may_be_a_string_a_period_or_layer_numbers():
    assert twin_of(hybrid_override_pattern="MEM*" * 12)["hybrid_override_pattern"] == "MEM*"
    assert twin_of(full_attention_interval=4)["num_hidden_layers"] == 4
    linear = {"full_attn_layers": [3, 6], "kda_layers": [1, 2, 4, 5], "num_heads": 32, "head_dim": 128}
    twin = twin_of(num_hidden_layers=6, linear_attn_config=linear)["linear_attn_config"]
    assert twin == {"full_attn_layers": [3], "kda_layers": [1, 2], "num_heads": 2, "head_dim": 128}


def test_layers_that_differ_still_do():
    assert twin_of(index_topk_pattern="FFSF" * 12)["index_topk_pattern"] == "FFS"
    assert twin_of(index_topk_freq=2)["num_hidden_layers"] == 3
    assert twin_of(sliding_window=[128, 4096, None] * 16)["sliding_window"] == [40, 80, None]
    twin = twin_of(num_key_value_heads=4, swa_num_key_value_heads=8)
    assert twin["swa_num_key_value_heads"] == 2 * twin["num_key_value_heads"]


@pytest.mark.parametrize(("value_heads", "kept"), [(16, 2), (32, 4), (48, 4)])
def test_state_heads_stay_grouped_and_kv_heads_keep_pace(value_heads, kept):
    twin = twin_of(linear_num_key_heads=16, linear_num_value_heads=value_heads)
    assert (twin["linear_num_key_heads"], twin["linear_num_value_heads"]) == (2, kept)
    assert twin["num_key_value_heads"] == kept


def test_what_shapes_a_page_stays_and_so_does_what_only_vllm_reads():
    kept = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "topk_method": "noaux_tc"}
    twin = twin_of(**kept, num_nextn_predict_layers=3)
    assert kept.items() <= twin.items()
    assert twin["num_nextn_predict_layers"] == 1


def test_limits_shrink_until_they_bite_and_an_absent_one_stays_absent():
    limits = {"sliding_window": 4096, "attention_chunk_size": 8192, "index_topk": 2048}
    twin = twin_of(**limits, attn_logit_softcapping=50.0)
    assert all(twin[name] <= twin["max_position_embeddings"] // 16 for name in limits)
    assert twin["attn_logit_softcapping"] < 1
    assert twin_of(sliding_window=None)["sliding_window"] is None


@pytest.mark.parametrize(("chosen", "count"), [(8, 4), (1, 1)])
def test_every_expert_is_chosen(chosen, count):
    kinds = ["dense"] * 3 + ["sparse"] * 45
    twin = twin_of(
        n_routed_experts=256, num_experts_per_tok=chosen, first_k_dense_replace=3, mlp_layer_types=kinds
    )
    assert twin["n_routed_experts"] == twin["num_experts_per_tok"] == count
    assert (twin["first_k_dense_replace"], twin["mlp_layer_types"]) == (1, ["dense", "sparse"])


def test_a_wrapper_stays_one_and_the_manifest_names_each_change():
    outer = {"model_type": "wrapper", "architectures": ["Wrapper"], "quantization_config": {"bits": 4}}
    real = outer | {"text_config": REAL, "vision_config": {"depth": 27, "patch_size": 14}}
    twin = shrink(real, dict)
    assert twin["text_config"] == twin_of()
    shrunk = manifest.differences(real, twin)
    assert shrunk["quantization_config"] == "dropped"
    assert shrunk["text_config.num_hidden_layers"] == "48 to 2"
    assert [key for key in shrunk if "vision" in key] == ["vision_config.depth"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"architectures": []}, "no architectures"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
        ({"num_hidden_layers": "many"}, "no number of layers"),
        ({"num_attention_heads": 0}, "no attention"),
    ],
)
def test_a_config_that_cannot_be_twinned_says_why(changes, reason):
    with pytest.raises(SetupError, match=reason):
        twin_of(**changes)


@pytest.mark.parametrize(
    ("quantiser", "asked", "cache"),
    [
        ({"quant_method": "fp8"}, "auto", "auto"),
        ({"kv_cache_scheme": None}, "auto", "auto"),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "auto", "fp8"),
        ({"quantization": {"kv_cache_quant_algo": "FP8"}}, "auto", "fp8"),
        ({"quantization": {"kv_cache_quant_algo": "NVFP4"}}, "auto", "nvfp4"),
        ({"kv_cache_scheme": {"num_bits": 4, "type": "float"}}, "auto", "nvfp4"),
        ({"kv_cache_scheme": {"num_bits": 8}, "weights": {"num_bits": 4}}, "auto", "fp8"),
        ({"kv_cache_scheme": {"num_bits": 8}}, "bfloat16", "bfloat16"),
    ],
)
def test_the_caches_quantisation_is_kept(tmp_path, quantiser, asked, cache):
    (tmp_path / "config.json").write_text(json.dumps(REAL | {"quantization_config": quantiser}))
    assert precision.cache_dtype(Case(model=f"twin:{tmp_path}", kv_cache_dtype=asked).spec) == cache


@pytest.mark.parametrize("name", ["twin:{}", "TWIN: {}/", "twin:{}/config.json"])
def test_a_config_is_read_as_people_save_and_name_it(tmp_path, name):
    text = "\n" + json.dumps(REAL, indent=2) + "\n\n"
    (tmp_path / "config.json").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert families.describe(name.format(tmp_path)).twin_of == REAL


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "has no config.json"),
        (b"", "not valid JSON"),
        (b"[]", "not hold a JSON object"),
        (b"{}", "is empty"),
        (json.dumps(REAL).encode("utf-16"), "not UTF-8"),
        (b" " * (17 << 20), "limit of 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_config_says_why(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(SetupError, match=reason):
        families.describe(f"twin:{tmp_path}")


@pytest.mark.parametrize(("kv_heads", "queries"), [(1, 4), (3, 4), (8, 4), (24, 2)])
def test_ranks_that_share_a_kv_head_get_two_query_heads_each_if_the_model_has_them(
    tmp_path, kv_heads, queries
):
    real = REAL | {"num_attention_heads": 48, "num_key_value_heads": kv_heads}
    (tmp_path / "config.json").write_text(json.dumps(real))
    whole, split = (
        Case(model=f"twin:{tmp_path}", engine={"decode_context_parallel_size": size}).spec for size in (1, 2)
    )
    twin = shrink(real, dict, store.served_model(split).queries_per_kv_head)
    assert twin["num_attention_heads"] == queries * twin["num_key_value_heads"]
    assert store.own_folder(split) != store.own_folder(whole) == store.folder(whole.model)


def test_a_suites_twin_is_found_beside_the_suite(tmp_path):
    (tmp_path / "suite.toml").write_text('[[matrix]]\nmodel = ["twin:./served", "twin:owner/model"]')
    (table,) = suite.load(str(tmp_path / "suite.toml")).tables
    assert list(table.model) == [f"twin:{tmp_path / 'served'}", "twin:owner/model"]


@pytest.mark.parametrize(
    ("version", "is_before"),
    [("0.26.0", True), ("0.29.0.dev4", False), ("0.35.0", False), ("0.1.dev1", False)],
)
def test_only_a_credible_version_rules_a_model_out(monkeypatch, version, is_before):
    monkeypatch.setattr(installation, "vllm_release", lambda: Version(version))
    assert installation.is_before(families.TINY["tiny-gdn"].oldest_release) == is_before


def test_the_model_of_odd_heads_still_has_them_once_it_is_shrunk():
    built = shrink(families.describe("tiny-odd-heads").twin_of, dict)
    assert (built["num_attention_heads"] / built["num_key_value_heads"], built["head_dim"]) == (3, 80)
