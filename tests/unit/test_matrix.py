import itertools
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.matrix import suite
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.matrix.expand import expand
from pytest_kvguard.matrix.shards import Shard
from pytest_kvguard.matrix.suite import MatrixTable

SUITE = (
    '[[matrix]]\ngpu = "b200"\nmodel = "tiny-mla"\nbackend = "FLASHINFER_MLA"\nblock_size = [32, "auto"]\n'
)
IDS = ["b200-tiny-mla-FLASHINFER_MLA-bs32-full", "b200-tiny-mla-FLASHINFER_MLA-bsauto-full"]
LM_EVAL = """\
model_name: "deepseek-ai/DeepSeek-V2-Lite-Chat"
tasks:
- name: "gsm8k"
  metrics:
  - name: "exact_match,strict-match"
    value: 0.671
  - name: "exact_match,flexible-extract"
    value: 0.664
limit: 1000
num_fewshot: 5
trust_remote_code: True
"""


def load(tmp_path, content, name="suite.toml", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return expand(suite.load(str(tmp_path / name)).tables, **options)


def ids(cases):
    return [case.id for case in cases]


@pytest.mark.parametrize(
    "content",
    [
        SUITE,
        "\ufeff" + SUITE,
        SUITE.replace("\n", "\r\n\r\n"),
        SUITE.replace("b200", " B200").replace("FLASHINFER_MLA", "flashinfer_mla").replace("auto", "Auto"),
    ],
)
def test_a_suite_reads_the_same_however_it_was_saved(tmp_path, content):
    assert ids(load(tmp_path, content)) == IDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SUITE + "blocksize = 16", "unknown key 'matrix.1.blocksize'"),
        (SUITE + 'length = "short"', "unknown length 'short'"),
        (SUITE + "length = []", "at least one value"),
        (SUITE + 'checks = ["gemoetry"]', "unknown value 'gemoetry'"),
        (SUITE + "engine = { block_size = 16 }", "belongs to an axis"),
        (SUITE + "gsm8k = { shots = 2 }", "not among its checks"),
        (SUITE + 'known_failure = { rule = "r", vllm = "soon", link = "l" }', "Invalid specifier"),
        (SUITE.replace("32", "-32"), "not a block size"),
        (SUITE + SUITE + 'checks = "ledger"', "occurs twice"),
        ("schema = 2\n" + SUITE, "upgrade kvguard"),
        ("[[matrix]\n", "not valid TOML"),
        ("", "nothing to run"),
        ('include = "suite.toml"', "includes itself"),
        ('tests = "gone.py"', "does not exist"),
        (SUITE.encode("utf-16"), "not UTF-8"),
        pytest.param("#" * (2 << 20), "over the limit", id="huge"),
    ],
)
def test_a_bad_suite_names_the_cause(tmp_path, content, message):
    with pytest.raises(SetupError, match=message):
        load(tmp_path, content)


def test_a_huge_matrix_is_refused_before_it_is_expanded():
    block = MatrixTable(block_size=range(1, 2001), length=[f"reduced:{size}" for size in range(100, 2100)])
    started = time.process_time()
    with pytest.raises(SetupError, match="4,000,000 cases, over the limit of 10,000"):
        expand([block])
    assert time.process_time() - started < 1


def test_ids_append_further_axes_and_a_stable_hash():
    case = Case(
        gpu="12.0",
        model="org/A Model",
        length="autofit:512",
        runner="v1",
        tensor_parallel=2,
        engine={"b": 1, "a": 2},
    )
    assert case.id.startswith("sm120-A_Model-auto-bsauto-autofit512-runner1-tp2-")
    assert (
        Case(engine={"b": 1, "a": 2}).id
        == Case(engine={"a": 2, "b": 1}).id
        != Case(engine={"a": 3, "b": 1}).id
    )
    assert Case(env={"A": "1"}).id != Case().id == "h100-tiny-gqa-auto-bsauto-full"


def test_an_option_replaces_an_axis_and_only_the_suites_own_values_stay_required(tmp_path):
    cases = load(tmp_path, SUITE + "required = true", overrides={"block_size": [16, 32]})
    assert [(case.block_size, case.required) for case in cases] == [(16, False), (32, True)]


def test_tables_that_meet_under_an_option_keep_all_their_checks():
    (case,) = expand(
        [MatrixTable(block_size=16, checks="geometry"), MatrixTable(block_size=32, checks="ledger")],
        {"block_size": [64]},
    )
    assert case.checks == ("geometry", "ledger")


@pytest.mark.parametrize("order", [1, -1])
def test_tables_that_meet_excuse_only_what_both_did(order):
    tables = [
        MatrixTable(block_size=16, waive=["feature:lora", "group:0"], workloads="aborts"),
        MatrixTable(block_size=64, required=True, waive="group:0"),
    ]
    (case,) = expand(tables[::order], {"block_size": [64]})
    assert (case.required, case.waive) == (True, ("group:0",))
    assert case.workloads == ("default", "aborts")


@pytest.mark.parametrize("name", ["token_budget", "timeout"])
@pytest.mark.parametrize("asked", list(itertools.product([None, 9, 3600], repeat=3)), ids=str)
def test_tables_that_meet_keep_the_largest_limit_be_it_the_default(name, asked):
    default = 300
    tables = [MatrixTable(block_size=16 << place, **{name: each}) for place, each in enumerate(asked)]
    (case,) = expand(tables, {"block_size": [64]})
    assert (case.ask.limit(name, default) or default) == max(each or default for each in asked)


@pytest.mark.parametrize("order", [1, -1])
def test_a_table_of_refusals_gives_way_where_it_meets_another(order):
    tables = [MatrixTable(block_size=16, refused=True), MatrixTable(block_size=64, required=True)]
    (case,) = expand(tables[::order], {"block_size": [64]})
    assert (case.refused, case.required) == (False, True)


@pytest.mark.parametrize(
    ("schema", "remedy"),
    [('"1"', "without quotes"), ("0", "such as 1"), ("9", "upgrade")],
)
def test_only_a_later_schema_asks_for_an_upgrade(tmp_path, schema, remedy):
    with pytest.raises(SetupError, match=remedy):
        load(tmp_path, f"schema = {schema}\n[[matrix]]")


@pytest.mark.parametrize(("thorough", "group"), [("true", "default"), ("false", "shapes")])
def test_a_thorough_suite_runs_all_workloads_where_one_that_it_includes_runs_shapes(
    tmp_path, thorough, group
):
    (tmp_path / "quick.toml").write_text('[[matrix]]\nworkloads = ["shapes", "samples"]\n' + SUITE)
    cases = load(tmp_path, f'include = "quick.toml"\nthorough = {thorough}')
    assert [case.workloads for case in cases] == [(group, "samples"), None, None]


def test_exclusions(tmp_path):
    assert ids(load(tmp_path, SUITE + 'exclude = [{ block_size = "auto" }]')) == IDS[:1]


@pytest.mark.parametrize(
    ("asked", "present", "expected"),
    [
        (["v1", "v2"], ["v1", "v2"], ["v1", "v2"]),
        (["v1", "v2"], ["v2"], ["auto"]),
        ("oldest", ["v1", "v2"], ["v1"]),
        ("v1", ["v2"], ["v1"]),
    ],
)
def test_the_runner_is_an_axis_where_a_release_has_both(asked, present, expected):
    assert [case.runner for case in expand([MatrixTable(runner=asked)], runners=present)] == expected


def test_pairwise_covers_every_pair_with_fewer_cases():
    values = {
        "gpu": ["h100", "b200"],
        "speculation": ["none", "ngram", "mtp"],
        "tensor_parallel": [1, 2],
        "kv_cache_dtype": ["auto", "fp8"],
    }
    cases = expand([MatrixTable(**values, pairwise=True)])
    assert len(cases) < 12
    for first, second in itertools.combinations(values, 2):
        assert {(getattr(c, first), getattr(c, second)) for c in cases} == set(
            itertools.product(values[first], values[second])
        )


@given(st.sets(st.text(min_size=1), max_size=60), st.integers(1, 9))
def test_shards_are_even_and_cover_every_case_once(case_ids, parts):
    shards = [Shard(part, parts).select(case_ids) for part in range(1, parts + 1)]
    assert sorted(itertools.chain(*shards)) == sorted(case_ids)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
    assert Shard(1, parts).select(sorted(case_ids, reverse=True)) == shards[0]


@pytest.mark.parametrize("name", suite.shipped())
@pytest.mark.parametrize("runners", [["v2"], ["v1", "v2"]])
def test_shipped_suites_expand(name, runners):
    loaded = suite.load(name)
    assert expand(loaded.tables, runners=runners) or loaded.tests


def test_the_gpu_suites_hold_all_fifteen_backends_on_the_virtual_gpu():
    cases = expand(suite.load("h100").tables + suite.load("b200").tables)
    assert len({case.backend for case in cases if not case.needs_real_gpu} - {"auto"}) == 15


def test_an_lm_eval_config_is_crossed_with_the_axes(tmp_path):
    cases = load(tmp_path, LM_EVAL, "model.yaml", overrides={"gpu": ["b200"], "block_size": [32, 64]})
    assert [(case.block_size, case.length, case.eager) for case in cases] == [
        (32, "reduced:4096", True),
        (64, "reduced:4096", True),
    ]
    assert cases[0].engine == {"trust_remote_code": True}
    assert [(score.scoring, round(score.floor, 3)) for score in cases[0].gsm8k.published] == [
        ("strict-match", 0.617),
        ("flexible-extract", 0.611),
    ]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (LM_EVAL.replace('"gsm8k"', "mmlu_pro"), "mmlu_pro"),
        (LM_EVAL + "gen_kwargs: x", "gen_kwargs"),
        (LM_EVAL + "backend: vllm-vlm", "backend"),
        ("- [", "YAML"),
    ],
)
def test_what_an_lm_eval_config_cannot_do_is_refused_by_name(tmp_path, content, name):
    with pytest.raises(SetupError, match=name):
        load(tmp_path, content, "model.yaml")
