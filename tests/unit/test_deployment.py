"""From a `vllm serve` line to its table, without vLLM's parser."""

import json
import shlex

import pytest
from configs import LLAMA
from deployments import deployed, fates, spec_of
from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.matrix import waivers
from pytest_kvguard.matrix.deployment import line, ranks
from pytest_kvguard.matrix.deployment.sheet import Sheet, flag
from pytest_kvguard.models import families

TP, PP = "tensor_parallel_size", "pipeline_parallel_size"
DCP, PCP = "decode_context_parallel_size", "prefill_context_parallel_size"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "config.json").write_text(json.dumps(LLAMA))
    return str(folder)


@pytest.mark.parametrize(
    "text",
    [
        "A=1 vllm serve m -tp 2",
        "env A=1 /opt/bin/vllm serve m -tp 2\n",
        "A='1' m  -tp\t2",
        "A=1 \\\n  vllm serve m \\ \n  -tp 2 \\\n",
        "\ufeff# prod\r\n\r\nA=1 vllm serve m \\\r\n  -tp 2\r\n",
    ],
)
def test_a_line_is_read_however_it_is_typed(text):
    assert line.read(text) == line.Line({"A": "1"}, ["m", "-tp", "2"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m --served-model-name a & vllm serve other", "'&', which is for a shell"),
        ("m --served-model-name a; true", "'a;', which is for a shell"),
        ("m --served-model-name a 2>log", "'2>log', which is for a shell"),
        ("m --served-model-name a # -tp 2", "'#', which is for a shell"),
        ("m -sc '{", "no closing quotation"),
        ("m " * 40_000, "over the limit of 65,536"),
    ],
    ids=range(6),
)
def test_what_only_a_shell_could_read_is_refused(text, message):
    with pytest.raises(SetupError, match=message):
        line.read(text)


def test_a_yaml_file_is_told_from_a_line_that_ends_in_one(tmp_path):
    path = tmp_path / "my server.yaml"
    path.touch()
    assert line.read(str(path)).config_file == path
    assert line.read("m --config a.yaml").words == ["m", "--config", "a.yaml"]


@given(st.lists(st.text("ab {}\"':,$-", min_size=1).filter(lambda word: word.strip() == word), max_size=5))
def test_a_rerun_gives_the_same_words(words):
    typed = line.read(shlex.join(["A=b c", "m", *words]))
    assert line.read(typed.without_secrets()) == typed == line.Line({"A": "b c"}, ["m", *words])


def test_a_rerun_and_a_table_hold_no_secret():
    text = (
        "HF_TOKEN=s3 VLLM_A_TOKEN_THRESHOLD=7 m --api-key s3 s3 --hf_token=s3 --x.password s3 "
        """--y '{"secret_key": "s3", "url": "redis://me:s3@h"}' --max-num-batched-tokens 9"""
    )
    rerun = line.read(text).without_secrets()
    assert "s3" not in rerun
    assert all(part in rerun for part in ("THRESHOLD=7", "tokens 9"))
    deployment = deployed(variables={"HF_TOKEN": "s3"}, hf_token="s3", additional_config={"password": "s3"})
    assert "s3" not in deployment.model_dump_json()


NAMES = st.sampled_from(["brand_new", "seed", "master_port", "enable_lora", "watermark", "additional_config"])
VALUES = st.recursive(
    st.integers(1, 9) | st.booleans() | st.sampled_from(["plain", "/mnt/kv", "tcp://peer:1"]),
    lambda inner: st.dictionaries(st.sampled_from(["size", "port", "inner"]), inner),
    max_leaves=6,
)


@given(st.dictionaries(NAMES, VALUES))
def test_every_value_is_accounted_for_once_and_kept_only_if_it_is_in_the_case(engine):
    deployment = deployed(**engine)
    in_case = dict(Sheet(deployment.table["engine"]).leaves())
    for keys, value in Sheet(engine).leaves():
        ways = {flag(keys[: depth + 1]) for depth in range(len(keys))}
        (decision,) = [each for each in deployment.decisions if each.name in ways]
        assert (in_case.get(keys) == value) == (decision.fate == "kept")
        assert decision.fate != "ignored" or keys[0] in ("seed", "master_port")
    assert waivers.parse(deployment.gaps) == tuple(deployment.gaps)


PLACES = st.sampled_from(["tcp://peer:7", "192.0.2.1", "peer:7000", "/mnt/kv", "[::1]:7", ["a:10,b:20"]])


@given(
    place=PLACES,
    is_twin=st.booleans(),
    connector=st.sampled_from(["OffloadingConnector", "NixlConnector", "ExampleConnector", "Mine"]),
    key=st.sampled_from(["shared_storage_path", "secondary_tiers", "spec_name", "block_size", "new"]),
)
def test_no_place_reaches_the_engine_or_the_report(place, is_twin, connector, key):
    deployment = deployed(
        is_twin=is_twin,
        variables=dict.fromkeys(("VLLM_HOST_IP", "NEW", "VLLM_NIXL_SIDE_CHANNEL_PORT"), "tcp://peer:7"),
        kv_transfer_config={
            "kv_connector": connector,
            "kv_port": 7,
            "kv_connector_extra_config": {key: place},
        },
        kv_events_config={"enable_kv_cache_events": True, "endpoint": place},
        ec_transfer_config={"ec_connector": "Mine", "ec_ip": place},
        additional_config={"inner": {"new": place}},
        **dict.fromkeys(("otlp_traces_endpoint", "data_parallel_address", "brand_new"), place),
    )
    assert (place if isinstance(place, str) else place[0]) not in deployment.model_dump_json()
    assert deployment.table["env"] == {}
    kept = {} if connector == "Mine" else {"kv_transfer_config": {"kv_connector": connector}}
    events = {"enable_kv_cache_events": True, "publisher": "null"}
    assert deployment.table["engine"] == {**kept, "kv_events_config": events}
    is_replaced = connector != "Mine" and key == "shared_storage_path"
    assert ("argument:kv-transfer-config" in deployment.gaps) != is_replaced
    assert {"argument:brand-new", "argument:new", "argument:ec-transfer-config"} <= deployment.gaps.keys()


@pytest.mark.parametrize(
    "engine",
    [
        {"kv_offloading_size": 64, "kv_offloading_backend": "lmcache"},
        {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_connector_module_path": "mine"}},
        {"speculative_config": {"method": "dspark", "model": "owner/head", "num_speculative_tokens": 3}},
        {"spec_model": "owner/draft", "spec_tokens": 3},
        {"prefix_cache_retention_interval": 32768},
        {"compilation_config": {"pass_config": {"fuse_rope_kvcache": True}}},
    ],
)
def test_what_a_twin_cannot_run_is_left_out_whole_and_is_a_gap(engine):
    deployment = deployed(**engine)
    assert deployment.table["engine"] == {}
    assert deployment.gaps


def test_replicas_are_kept_only_if_they_share_experts():
    assert fates(deployed(data_parallel_size=8)) == {"--data-parallel-size": "scaled"}
    deployment = deployed("tiny-mla-experts", data_parallel_size=8, enable_dbo=True)
    assert deployment.table["engine"] == {"data_parallel_size": 2}
    assert set(deployment.gaps) == {"argument:enable-dbo"}
    too_many = deployed("tiny-mla-experts", **{"data_parallel_size": 8, TP: 2, PP: 2})
    assert set(too_many.gaps) == {"argument:data-parallel-size"}


SIZES = st.sampled_from([1, 2, 4, 8, 16])


@given(tensor=SIZES, pipeline=SIZES, prefill=SIZES, has_latent_cache=st.booleans(), data=st.data())
def test_ranks_stay_few_and_valid_and_no_split_is_lost_unsaid(
    llama, tensor, pipeline, prefill, has_latent_cache, data
):
    valid = [size for size in (1, 2, 4, 8, 16) if size <= tensor] if prefill == 1 else [1, prefill]
    asked = {TP: tensor, PP: pipeline, PCP: prefill, DCP: data.draw(st.sampled_from(valid))}
    deployment = deployed("tiny-mla" if has_latent_cache else llama, **asked)
    got = dict.fromkeys(asked, 1) | spec_of(deployment).arguments
    assert got[TP] * got[PP] * got[PCP] <= ranks.MOST_RANKS
    if got[PCP] > 1:
        assert got[DCP] in (1, got[PCP], got[TP] * got[PCP])
    elif got[DCP] > 1:  # the twin has two KV heads
        assert got[TP] == got[DCP] * (1 if has_latent_cache else 2)
    for name, size in asked.items():
        assert (got[name] > 1) == (size > 1 and fates(deployment)[flag((name,))] != "gap")


@pytest.mark.parametrize(
    ("asked", "length"), [(-1, "autofit"), (700, "reduced:700"), (32768, "reduced:1801"), (131072, "full")]
)
def test_a_length_comes_about_as_the_lines_does(llama, asked, length):
    assert spec_of(deployed(llama, max_model_len=asked)).length == length


@given(step=st.integers(8, 1 << 16), requests=st.integers(1, 1024), is_chunked=st.booleans())
def test_sizes_only_shrink_and_their_limits_still_act(step, requests, is_chunked):
    asked = {
        "max_num_batched_tokens": step,
        "max_num_seqs": requests,
        "long_prefill_token_threshold": step - 1,
    }
    got = deployed(**asked, enable_chunked_prefill=is_chunked).table["engine"]
    assert all(0 < got[name] <= size for name, size in asked.items())
    assert got["max_num_batched_tokens"] == min(step, 128 if is_chunked else 2048)
    assert not is_chunked or got["long_prefill_token_threshold"] < got["max_num_batched_tokens"]


def test_memory_and_graphs_are_a_twins_unless_the_line_is_run_as_written():
    asked = {
        "kv_cache_memory_bytes": 1 << 36,
        "kv_offloading_size": 64,
        "max_cudagraph_capture_size": 16,
        "compilation_config": {"cudagraph_capture_sizes": [1, 512], "cudagraph_mode": "FULL"},
        "quantization": "fp8",
        "speculative_config": {"method": "eagle", "model": "owner/head"},
    }
    small = {"kv_offloading_size": 0.25, "compilation_config": {"cudagraph_mode": "FULL"}}
    small["speculative_config"] = {"method": "eagle"}  # kvguard generates the head
    assert deployed(**asked).table["engine"] == small
    written = spec_of(deployed(is_twin=False, **asked, tensor_parallel_size=8, max_model_len=32768))
    assert (written.engine, written.tensor_parallel, written.length) == (asked, 8, "reduced:32768")


def test_a_host_cache_of_vllms_own_size_is_scaled_too():
    engine = deployed(kv_transfer_config={"kv_connector": "SimpleCPUOffloadConnector"}).table["engine"]
    assert engine["kv_transfer_config"]["kv_connector_extra_config"] == {"cpu_bytes_to_use": 1 << 28}


def test_the_speculation_axis_adds_nothing_to_a_line():
    for config, axis in (({"method": "mtp"}, "mtp"), ({"method": "ngram", "prompt_lookup_max": 1}, "none")):
        asked = {**config, "num_speculative_tokens": 1}
        spec = spec_of(deployed(speculative_config=asked))
        assert (spec.speculation, spec.speculative_config) == (axis, asked)


def test_overrides_change_the_config_that_is_twinned(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("KVGUARD_CACHE", str(tmp_path))
    overrides = {"max_position_embeddings": 1 << 20, "sliding_window": 4096}
    spec = spec_of(deployed(llama, hf_overrides=overrides, max_model_len=131072))
    assert families.describe(spec.model).twin_of == LLAMA | overrides
    assert (spec.engine, spec.length_kind) == ({}, "reduced")


def test_a_repositorys_code_is_trusted_only_where_it_is_needed_and_named(llama):
    def is_trusted(name, **settings):
        return "trust_remote_code" in deployed(name, trust_remote_code=True, **settings).table["engine"]

    assert is_trusted(llama, needs_code=True)
    assert not is_trusted(llama)
    assert not is_trusted("owner/model", supplied=llama, needs_code=True)


def test_variables_are_kept_unless_they_are_known_to_be_the_machines():
    kept = {"VLLM_KV_CACHE_LAYOUT": "HND", "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512", "NEW": "1"}
    deployment = deployed(variables={**kept, "CUDA_VISIBLE_DEVICES": "0,1", "KVGUARD_PROBE": "{}"})
    assert (deployment.table["env"], deployment.gaps) == (kept, {})
