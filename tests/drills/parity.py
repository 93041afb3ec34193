"""Sets kvguard beside lm-eval's vLLM model, vLLM's own harness and vLLM's argument parser.

A script, since it imports torch: parity.py MODEL_FOLDER GSM8K_FOLDER RESULT_FILE. No engine is built.
A stand-in model answers by a rule on the token ids, so that equal prompts get equal outputs.
"""

import dataclasses
import importlib.util
import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import datasets
import lm_eval
import pydantic
import vllm
import yaml
from lm_eval.models import vllm_causallms
from lm_eval.tasks import TaskManager
from vllm.config import ModelConfig
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.tokenizers import get_tokenizer
from vllm.utils.argparse_utils import FlexibleArgumentParser

from pytest_kvguard.accuracy.rows import read_rows
from pytest_kvguard.domain.settings import Gsm8k
from pytest_kvguard.engine import launch
from pytest_kvguard.inside.gsm8k import harness, vllm_harness
from pytest_kvguard.inside.gsm8k.tokenising import Tokeniser
from pytest_kvguard.matrix import server_arguments, suite
from pytest_kvguard.matrix.axes import kv_cache_dtype
from pytest_kvguard.matrix.expand import expand

MODEL, DATA, RESULT = sys.argv[1:]
SOURCE = os.environ.get("KVGUARD_TEST_VLLM_SOURCE")
ROWS = read_rows(Path(DATA))
QUESTIONS = 24
COMMAND_LINES = [
    "--max-model-len 4K -tp 2 --enforce-eager --block_size=32 --kv-cache-dtype fp8 --port 1 -O1",
    "--revision 1234 --gpu-memory-utilization 0.5 --quantization None --max-num-batched-tokens 1.5k",
    "--disable-flashinfer-autotune --no-enable-prefix-caching --enable-hybrid-kv-cache-manager -ep",
    "--cudagraph-capture-sizes 1 2 --kv-cache-dtype-skip-layers 0 --attention-backend TRITON_ATTN",
    "-cc.mode=3 -cc.custom_ops+ all,-rms_norm --hf-overrides.a.b 2k --hf-overrides.a.c text",
    """--speculative-config '{"method": "ngram"}' --moe-backend triton""",
]


class Model:
    """Keeps what it is asked."""

    def __init__(self, folder):
        self.tokenizer, self.asked = get_tokenizer(folder), []
        self.config = ModelConfig(folder)
        self.llm_engine = SimpleNamespace(
            model_config=self.config, vllm_config=SimpleNamespace(model_config=self.config)
        )

    def get_tokenizer(self):
        return self.tokenizer

    def reply(self, tokens):
        text = self.tokenizer.decode(tokens).rpartition("Question: ")[2]
        truth = next(row["answer"] for row in ROWS["test"] if text.startswith(row["question"]))
        unmarked = truth.replace("####", "So")
        replies = [truth, unmarked, f"{truth} Question: 7", "#### 0.5", "", f"{truth}.05", f"-{unmarked}"]
        return replies[sum(tokens) % len(replies)]

    def generate(self, prompts, sampling_params, **_options):
        replies = []
        for prompt, sampling in zip(prompts, sampling_params, strict=True):
            self.asked.append([prompt["prompt_token_ids"], repr(sampling)])
            replies.append(SimpleNamespace(text=self.reply(prompt["prompt_token_ids"])))
        return [SimpleNamespace(outputs=[reply]) for reply in replies]

    def complete(self, prompts, **sampling):
        parameters = [vllm.SamplingParams(temperature=0.0, **sampling)] * len(prompts)
        outputs = self.generate([{"prompt_token_ids": prompt} for prompt in prompts], parameters)
        return [output.outputs[0].text for output in outputs]


def beside_lm_eval(folder, settings, gen_kwargs=None):
    theirs, ours = Model(folder), Model(folder)
    vllm_causallms.LLM = lambda **_arguments: theirs
    tasks = str(Path(lm_eval.__file__).parent / "tasks/gsm8k")
    results = lm_eval.simple_evaluate(
        vllm_causallms.VLLM(folder, add_bos_token=settings.add_bos_token, max_model_len=8192),
        tasks=["gsm8k"],
        limit=QUESTIONS,
        apply_chat_template=settings.apply_chat_template,
        fewshot_as_multiturn=settings.fewshot_as_multiturn,
        gen_kwargs=gen_kwargs,
        task_manager=TaskManager(include_path=tasks, include_defaults=False),
        bootstrap_iters=0,
    )["results"]["gsm8k"]
    evaluator = harness.Evaluator(settings, ROWS, ours.tokenizer, 8192, ours.complete, ours.config)
    evaluator.evaluate(8)
    evaluation = evaluator.evaluate(QUESTIONS)
    their_scores = [results[f"exact_match,{name}"] for name in ("strict-match", "flexible-extract")]
    our_scores = [
        sum(getattr(answer, name) for answer in evaluation.answers) / QUESTIONS
        for name in ("correct", "correct_flexibly")
    ]
    return {
        "theirs": {"asked": sorted(theirs.asked), "scores": their_scores},
        "ours": {"asked": sorted(ours.asked), "scores": our_scores},
        "prompt_hashes": evaluation.prompt_hashes,
        "text_hashes": evaluation.text_hashes,
    }


def lm_eval_results():
    splits = datasets.DatasetDict({split: datasets.Dataset.from_list(ROWS[split]) for split in ROWS})
    datasets.load_dataset = lambda *_args, **_kwargs: splits
    # The model's own template opens with the BOS token. This one does not, and shows enable_thinking.
    retemplated = shutil.copytree(MODEL, "retemplated", ignore=shutil.ignore_patterns("*.safetensors"))
    Path(retemplated, "chat_template.jinja").write_text(
        "{{ enable_thinking is defined }}"
        "{% for each in messages %}[{{ each.role }}]{{ each.content }}{% endfor %}"
    )
    chat = {"apply_chat_template": True}
    styles = {
        "plain": (MODEL, {}),
        "chat": (MODEL, chat),
        "multiturn": (MODEL, {**chat, "fewshot_as_multiturn": True}),
        "retemplated": (retemplated, {**chat, "fewshot_as_multiturn": True}),
    }
    results = {
        f"{style}-{bos}": beside_lm_eval(folder, Gsm8k(questions=QUESTIONS, add_bos_token=bos, **settings))
        for style, (folder, settings) in styles.items()
        for bos in (True, False, None)
    }
    gen_kwargs = "temperature=0.5,max_gen_toks=99,until=So,repetition_penalty=1.1"
    task = {"name": "gsm8k", "metrics": [{"name": "exact_match,strict-match", "value": 1}]}
    case = case_of({"tasks": [task], "limit": QUESTIONS, "gen_kwargs": gen_kwargs})
    return {**results, "gen_kwargs": beside_lm_eval(MODEL, case.gsm8k, gen_kwargs)}


def silent_end_of_text():
    tokenizer = SimpleNamespace(eos_token_id=2, eos_token="</s>", decode=lambda _tokens: "")
    return Tokeniser(tokenizer, None, None).end_of_text


def case_of(config):
    Path("config.yaml").write_text(yaml.safe_dump({"model_name": MODEL, **config}))
    (case,) = expand(suite.load("config.yaml").tables)
    return case


def beside_vllms_harness(prefix):
    spec = importlib.util.spec_from_file_location("theirs", Path(SOURCE, "tests/evals/gsm8k/gsm8k_eval.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.load_gsm8k_data = lambda: (ROWS["train"], ROWS["test"])
    theirs, ours = Model(MODEL), Model(MODEL)

    async def post(prompt, temperature, max_tokens, stop, **_request):
        assert temperature == 0
        return theirs.complete([theirs.tokenizer.encode(prompt)], max_tokens=max_tokens, stop=stop)[0], 1

    module.call_vllm_api = post
    result = module.evaluate_gsm8k(num_questions=100, gen_prefix=prefix)
    settings = case_of({"accuracy_threshold": 1, "num_questions": 100, "gen_prefix": prefix}).gsm8k
    evaluator = vllm_harness.Evaluator(settings, ROWS, ours, ours.complete)
    evaluator.evaluate(8)
    answers = evaluator.evaluate(100).answers
    texts = [row["answer"] for row in ROWS["test"]] + ["", "00", "007", "1,2.30", "\u0663", "-4", "1_0"]
    return {
        "theirs": {
            "asked": sorted(theirs.asked),
            "scores": [result["accuracy"], result["invalid_rate"]],
            "numbers": [module.get_answer_value(text) for text in texts],
        },
        "ours": {
            "asked": sorted(ours.asked),
            "scores": [
                sum(answer.correct for answer in answers) / 100,
                sum(not answer.answered for answer in answers) / 100,
            ],
            "numbers": [int(vllm_harness.last_number(text) or module.INVALID) for text in texts],
        },
    }


def argument_differences(parser, command_line):
    """Where the engine that kvguard would build departs from what `vllm serve` reads."""
    defaults, theirs = (vars(parser.parse_args(words)) for words in ([], shlex.split(command_line)))
    case = case_of({"accuracy_threshold": 1, "server_args": command_line})
    ours = launch.launch(case.spec, Path(MODEL), virtual=False).arguments
    if case.spec.replicas > 1:  # each replica is told this by a variable
        ours["data_parallel_size"] = case.spec.replicas
    if "backend" in (table := server_arguments.parse(command_line).get("attention_config", {})):
        assert ours.pop("attention_backend") == table["backend"]
        ours["attention_config"] = {**ours["attention_config"], "backend": table["backend"]}
    differences = []
    for name, value in theirs.items():
        is_passed_over = name in server_arguments.HTTP_ONLY or name in server_arguments.CHAT_ONLY
        if is_passed_over or (name not in case.engine and value == defaults[name]):
            continue
        own = ours.get(name, "absent")
        if dataclasses.is_dataclass(value) and isinstance(own, dict):
            own = pydantic.TypeAdapter(type(value)).validate_python(own)
        if name == "kv_transfer_config":
            own.engine_id = value.engine_id  # drawn at random
        if name == "optimization_level":
            value = int(value)  # as the config then does
        if own != value:
            differences.append(f"{command_line}: {name} is {own!r}, not {value!r}")
    return differences


def argument_results():
    parser = make_arg_parser(FlexibleArgumentParser())
    command_lines = set(COMMAND_LINES)
    if SOURCE:
        for path in Path(SOURCE, "tests/evals/gsm8k/configs").rglob("*.yaml"):
            command_lines.add((yaml.safe_load(path.read_text()) or {}).get("server_args", ""))
    fields = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
    passed_over = server_arguments.HTTP_ONLY.keys() | server_arguments.CHAT_ONLY.keys()
    return {
        "differences": [each for line in command_lines for each in argument_differences(parser, line)],
        "passed over, though the engine's": sorted(passed_over & fields),
        "passed over, though unknown": sorted(passed_over - vars(parser.parse_args([])).keys()),
        "unknown cache dtypes": sorted(
            set(vllm.config.cache.KV_CACHE_DTYPES) - set(kv_cache_dtype.KV_CACHE_DTYPES)
        ),
    }


vllm.platforms.current_platform.device_type = "cpu"  # vLLM's parser wants some device
results = {
    "arguments": argument_results(),
    "vllm": [beside_vllms_harness(prefix) for prefix in ("", " <think>\n</think>\n") if SOURCE],
    "lm-eval": lm_eval_results(),
    "silent end of text": silent_end_of_text(),
}
Path(RESULT).write_text(json.dumps(results))
