"""The benchmark of vllm#24692: 100 random prompts, 128 tokens in and 128 out. It is recorded, not gated."""

from pytest_kvguard.examiner import Examiner
from pytest_kvguard.findings import Finding
from pytest_kvguard.workloads.general import Draft

_PROMPTS, _TOKENS = 100, 128


def throughput(examiner: Examiner) -> list[Finding]:
    draft = Draft("throughput", examiner.sizes, examiner.runtime.settings.seed)
    for index in range(_PROMPTS):
        draft.add(f"prompt-{index}", draft.tokens(_TOKENS), _TOKENS)
    run = examiner.run(draft.finish(), "plain")
    if run.trace:
        rate = sum(len(done.tokens) for done in run.completions) / run.trace.seconds
        examiner.record.metrics["output_tokens_per_second"] = round(rate, 1)
        examiner.record.notes.append(
            f"{rate:.0f} output tokens a second on {examiner.record.device}, with top logprobs on"
        )
    return run.findings
