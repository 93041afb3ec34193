"""lm-eval's own gsm8k task, against a live engine."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import yaml
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from pytest_kvguard.accuracy.scores import Answer, Evaluation, Rows
from pytest_kvguard.errors import SetupError
from pytest_kvguard.matrix.settings import Gsm8k

_FEWSHOT_SEED = 1234  # simple_evaluate's; evaluate() would leave the sampler unseeded
_NO_ANSWER = "[invalid]"


class _Adapter(LM):  # type: ignore[misc]
    def __init__(self, generate: Callable[[list[str], list[str]], list[str]]) -> None:
        super().__init__()
        self._generate = generate

    def generate_until(self, requests: list[Any]) -> list[str]:
        return self._generate([request.args[0] for request in requests], list(requests[0].args[1]["until"]))

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        raise NotImplementedError("gsm8k only generates")

    loglikelihood_rolling = loglikelihood


class Evaluator:
    """Evaluates ever longer prefixes of the questions, generating each answer once."""

    def __init__(
        self,
        settings: Gsm8k,
        rows: Rows | None,
        tokenizer: Any,
        max_model_len: int,
        complete: Callable[..., list[str]],
    ) -> None:
        self._settings, self._tokenizer, self._complete = settings, tokenizer, complete
        self._tasks = _load_task(settings, rows)
        self._outputs: dict[str, str] = {}
        self._prompts: dict[str, list[int]] = {}
        self._hashes: list[str] = []
        self._stop: list[str] = []
        self._evaluate(self._rehearse, settings.questions)
        if len(self._hashes) < settings.questions:
            raise SetupError(
                f"The suite asks for {settings.questions} GSM8K questions, "
                f"and the data has {len(self._hashes)}."
            )
        longest = max(map(len, self._prompts.values()))
        if longest + settings.max_new_tokens > max_model_len:
            raise SetupError(
                f"A {settings.shots}-shot prompt of {longest} tokens and {settings.max_new_tokens} new "
                "ones do not fit "
                f"max_model_len {max_model_len}, and prompts are never cut. Use a length of at least "
                f"{longest + settings.max_new_tokens}, or fewer shots with a baseline of their own."
            )

    def evaluate(self, count: int) -> Evaluation:
        samples = self._evaluate(self._answer, count)["samples"]["gsm8k"] if count else []
        by_filter = {(sample["doc_id"], sample["filter"]): sample for sample in samples}
        answers = []
        for index in range(count):
            strict, flexible = by_filter[index, "strict-match"], by_filter[index, "flexible-extract"]
            answers.append(
                Answer(
                    question=strict["doc"]["question"],
                    prompt_hash=self._hashes[index],
                    output=strict["resps"][0][0],
                    answered=strict["filtered_resps"][0] != _NO_ANSWER,
                    correct=bool(strict["exact_match"]),
                    correct_flexibly=bool(flexible["exact_match"]),
                )
            )
        return Evaluation(answers, self._stop, self._hashes)

    def _evaluate(self, generate: Callable[[list[str], list[str]], list[str]], count: int) -> Any:
        self._tasks["tasks"]["gsm8k"].set_fewshot_seed(_FEWSHOT_SEED)
        return lm_eval.evaluate(lm=_Adapter(generate), task_dict=self._tasks, limit=count, bootstrap_iters=0)

    def _rehearse(self, prompts: list[str], until: list[str]) -> list[str]:
        """Learns every prompt, so that one too long is refused before any is run."""
        special = (
            {}
            if self._settings.add_bos_token is None
            else {"add_special_tokens": self._settings.add_bos_token}
        )
        self._prompts = {prompt: self._tokenizer.encode(prompt, **special) for prompt in prompts}
        self._hashes = [hashlib.sha256(prompt.encode()).hexdigest()[:12] for prompt in prompts]
        self._stop = list(dict.fromkeys([*until, self._tokenizer.decode([self._tokenizer.eos_token_id])]))
        return [""] * len(prompts)

    def _answer(self, prompts: list[str], _until: list[str]) -> list[str]:
        new = [prompt for prompt in prompts if prompt not in self._outputs]
        texts = self._complete(
            [self._prompts[prompt] for prompt in new],
            max_tokens=self._settings.max_new_tokens,
            stop=self._stop,
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
        )
        for prompt, text in zip(new, texts, strict=True):
            for stop in self._stop:
                text = text.partition(stop)[0]
            self._outputs[prompt] = text
        return [self._outputs[prompt] for prompt in prompts]


def _load_task(settings: Gsm8k, rows: Rows | None) -> Any:
    config = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml").read_text())
    config.pop("tag", None)
    config["num_fewshot"] = settings.shots
    if rows:
        if len(rows["train"]) < settings.shots:
            raise SetupError(
                f"train.jsonl has {len(rows['train'])} rows, too few for {settings.shots} shots."
            )
        splits = datasets.DatasetDict({split: datasets.Dataset.from_list(rows[split]) for split in rows})
    else:
        try:
            splits = datasets.load_dataset(config["dataset_path"], config["dataset_name"])
        except Exception as error:  # the hub's errors come from several libraries
            raise SetupError(
                f"Cannot get {config['dataset_path']} from the hub ({str(error).partition(chr(10))[0]}). "
                "Pass --kvguard-gsm8k-data with a folder that holds train.jsonl and test.jsonl."
            ) from None
    config["custom_dataset"] = lambda **_metadata: splits
    return TaskManager(include_defaults=False).load([config])  # the default index takes 20 s to build
