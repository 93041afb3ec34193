"""`kvguard run` on a script as users write them, with vLLM's defaults."""

SCRIPT = """
import sys
from vllm import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=256, max_num_seqs=2, max_num_batched_tokens=32)
(output,) = llm.generate(sys.argv[1], SamplingParams(temperature=0, max_tokens=4))
print("It says:", output.outputs[0].text)
sys.exit(7)
"""


def test_a_trained_model_answers_and_the_status_is_the_scripts(command, pytester):
    done = command("run", pytester.makepyfile(script=SCRIPT), "The capital of France is")
    assert (done.returncode, "It says:  Paris" in done.stdout) == (7, True), done.stdout
    assert "this is a virtual h100" in done.stdout
