"""--kvguard-serve, with vLLM's own parser and fake engines."""

import json
import shlex
from xml.etree import ElementTree

import pytest
from configs import LLAMA
from fakes import WrongSlot

from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.session import serve

LINE = "tiny-gqa --block-size 32 --max-num-seqs 256 --port 8001 --api-key s3cret"
WITH_A_PEER = (
    """tiny-gqa --kv-transfer-config '{"kv_connector": "MooncakeConnector", "kv_role": "kv_both"}'"""
)
# Workers are other processes. They get fake engines, and a parser that fails if it is used.
CONFTEST = """
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.session import engines, serve

def pytest_addoption(pluginmanager):
    stash = pluginmanager.getplugin("pytestconfig").stash
    stash.setdefault(engines.ENGINE_MAKER, FakeEngine)
    stash.setdefault(serve.PARSER, object())
"""


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    runtime = Runtime(tmp_path_factory.mktemp("parser"), RunSettings())
    try:
        with serve.start_parser(runtime, Case(), is_virtual=True) as started:
            yield started
    finally:
        runtime.servers.stop()


@pytest.fixture
def served(faked, parser, pytester):
    class SharesTheParser:
        @pytest.hookimpl(tryfirst=True)
        def pytest_cmdline_main(self, config):
            config.stash[serve.PARSER] = parser

    (pytester.mkdir("llama") / "config.json").write_text(json.dumps(LLAMA))

    def run(line, *arguments, **settings):
        arguments = [f"--kvguard-serve={line}", "--kvguard-device=virtual", *arguments]
        return faked(*arguments, plugins=[SharesTheParser()], **settings)

    return run


def test_a_line_gets_a_verdict_and_every_report_says_what_became_of_it(served):
    ran = served(f"VLLM_PORT=7 vllm serve \\\n {LINE}")
    (case,) = ran.cases.values()
    assert (ran.status, case["outcome"], case["axes"]["block_size"]) == (0, "passed", 32)
    assert {each["name"]: each["fate"] for each in ran.report["deployment"]["decisions"]} == {
        "--block-size": "kept",
        "--max-num-seqs": "scaled",
        **dict.fromkeys(("--port", "--api-key", "VLLM_PORT"), "ignored"),
    }
    pages = [(ran.folder / f"report.{suffix}").read_text() for suffix in ("md", "html", "xml")]
    for text in (ran.text, *pages):
        assert "--max-num-seqs 256 to 8" in text
        assert "--api-key, --port: for the HTTP server" in text
        assert "s3cret" not in text + case["rerun"]
    assert (
        ElementTree.fromstring(pages[-1]).find(".//property[@name='kept']").get("value") == "--block-size 32"
    )

    line, *others = shlex.split(case["rerun"].partition("pytest -p kvguard ")[2])
    again = served(line.removeprefix("--kvguard-serve="), *others, "-k", "ledger", engine=WrongSlot)
    assert (again.status, again.cases[case["id"]]["outcome"]) == (1, "failed")


def test_what_is_left_out_is_a_gap_on_each_worker_until_it_is_waived(served, pytester):
    waived = served(WITH_A_PEER, "--kvguard-waive=argument:kv-transfer-config", "-k", "geometry")
    assert waived.status == 0
    assert "argument:kv-transfer-config" in next(iter(waived.cases.values()))["coverage"]["waived"]

    pytester.makeconftest(CONFTEST)
    ran = served(WITH_A_PEER, "-n2", "--kvguard-block-size=16,32", "-k", "geometry")
    endings = [(case["outcome"], case["coverage"]["gaps"]) for case in ran.cases.values()]
    assert (ran.status, endings) == (1, [("error", ["argument:kv-transfer-config"])] * 2)


def test_vllm_reads_the_line_and_only_what_it_gives_comes_back(parser):
    parsed = parser.parse(
        shlex.split(
            "m -tp 1 --max_model_len 32K --no-enable-prefix-caching -ac.backend=FLASH_ATTN "
            "--uvicorn-log-l info "
            """--chat-template /on/another/machine.jinja -cc '{"cudagraph_mode": "FULL"}' -O2"""
        )
    )
    assert (parsed.model, set(parsed.server)) == ("m", {"uvicorn_log_level", "chat_template"})
    assert parsed.engine == {
        "tensor_parallel_size": 1,
        "max_model_len": 32768,
        "enable_prefix_caching": False,
        "attention_config": {"backend": "FLASH_ATTN"},
        "compilation_config": {"cudagraph_mode": "FULL"},
        "optimization_level": "2",
    }


@pytest.mark.parametrize(
    "text",
    [
        "model: owner/model\ntensor-parallel-size: 8\nkv-cache-dtype: fp8\n",
        "\ufeff\r\ntensor_parallel_size: 8\r\n\r\nkv-cache-dtype: fp8 # \u00bd the bytes\r\n",
    ],
)
def test_a_yaml_file_takes_its_config_from_the_model_option(served, pytester, text):
    (pytester.path / "serve.yaml").write_bytes(text.encode())
    ran = served("serve.yaml", "--kvguard-model=llama", "--collect-only")
    assert ran.status == 0
    assert "test_ledger[h100-twin-llama-auto-bsauto-full-tp2-fp8]" in ran.text
    assert "scaled   --tensor-parallel-size 8 to 2" in ran.text


def test_a_config_that_vllm_cannot_read_is_not_blamed_on_the_line(served, pytester):
    unknown = LLAMA | {"model_type": "only_mine", "architectures": ["OnlyMineForCausalLM"]}
    (pytester.mkdir("unknown") / "config.json").write_text(json.dumps(unknown))
    ran = served("unknown -tp 3 --trust-remote-code", "--collect-only")
    assert ran.status == 0
    assert "note     vLLM could not judge the line at its real sizes" in ran.text
    assert "kept     --trust-remote-code true" in ran.text


def test_an_axis_option_replaces_the_lines_value_and_says_so(served):
    ran = served("llama --block-size 64 --max-model-len 8k", "--kvguard-block-size=16", "--collect-only")
    assert "[h100-twin-llama-auto-bs16-reduced1801]" in ran.text
    assert "ignored  --block-size: replaced by --kvguard-block-size" in ran.text


@pytest.mark.parametrize(
    ("line", "option", "message"),
    [
        ("llama --frobnicate", "-q", "unrecognized arguments: --frobnicate"),
        ("llama --max-num-seqs many", "-q", "invalid int value: 'many'"),
        ("llama --enable-auto-tool-choice", "-q", "requires --tool-call-parser"),
        ("llama -tp 3", "-q", "must be divisible by tensor parallel size (3)"),  # though 2 would run
        ("llama --max-model-len 1m", "-q", "greater than the derived max_model_len"),
        ("llama --config=list.yaml", "-q", "vLLM would not read that file"),
        ("list.yaml", "-q", "list.yaml holds no arguments of vllm serve"),
        ("endless.yaml", "-q", "endless.yaml has aliases"),
        ("absent.yaml", "-q", "Cannot read absent.yaml"),
        ("vllm serve -tp 2", "-q", "The line names no model"),
        ("llama", "--kvguard-suite=smoke", "Leave out --kvguard-suite"),
        ("llama", "--kvguard-model=a,b", "give --kvguard-model only one"),
        ("llama", "--kvguard-serve-as-written", "needs 1 real local GPU(s)"),
    ],
)
def test_a_bad_line_is_a_usage_error(served, pytester, line, option, message):
    pytester.makefile(".yaml", list="- llama", endless="model: &loop [*loop]")
    ran = served(line, option)
    assert ran.status == pytest.ExitCode.USAGE_ERROR
    assert message in ran.text
    assert "Traceback" not in ran.text
