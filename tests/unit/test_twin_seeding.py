"""A twin's weights keep one lost write loud, and rounding quiet, whatever its layers do to their outputs."""

import pytest
import torch
import transformers

from pytest_kvguard.checks.logprobs import deviations
from pytest_kvguard.models import families
from pytest_kvguard.models.twins import build

PROMPT = 63
LOST_POSITIONS = {"full_attention": 20, "sliding_attention": 50}  # outside a twin's window, and inside it
COMMON = {
    "head_dim": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 12,
    "layer_types": [*["sliding_attention"] * 5, "full_attention"] * 2,
    "sliding_window": 1024,
}
CONFIGS = {
    "plain": {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]},
    "normed": {"model_type": "olmo3", "architectures": ["Olmo3ForCausalLM"]},
    "flagged-windows": {"model_type": "exaone4", "architectures": ["Exaone4ForCausalLM"]},
    "tied-with-side-inputs": {"model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"]},
}


def last_logprobs(model, tokens, spoilt_kind=None):
    cache = transformers.DynamicCache()
    model(tokens[:, :PROMPT], past_key_values=cache)
    for layer, kind in zip(cache.layers, model.config.layer_types, strict=True):
        if kind == spoilt_kind:
            for cached in (layer.keys, layer.values):
                cached[:, :, LOST_POSITIONS[kind]].normal_(std=4)
    return model(tokens[:, PROMPT:], past_key_values=cache).logits.float().log_softmax(-1)


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_a_lost_write_in_either_kind_of_layer_is_far_above_the_noise(name, tmp_path):
    build.build(COMMON | CONFIGS[name], tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.manual_seed(0)
    tokens = torch.randint(3, 512, (4, PROMPT + 3))
    exact = last_logprobs(model, tokens)
    top = exact.topk(5).indices

    def errors(logprobs):
        return (logprobs - exact).gather(-1, top).abs().amax((1, 2))

    signals = {kind: errors(last_logprobs(model, tokens, kind)).median() for kind in LOST_POSITIONS}
    noise = errors(last_logprobs(model.bfloat16(), tokens)).max()
    assert min(signals.values()) > 5 * noise, (signals, noise)
    assert (top[..., 0] == tokens[:, PROMPT:]).float().mean() < 0.5


@torch.no_grad()
def test_no_first_token_makes_a_delta_rule_layer_magnify_rounding(tmp_path):
    build.build(families.describe("tiny-gdn").twin_of, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    tokens = torch.arange(3, 512)[:, None]
    exact = model(tokens, use_cache=False).logits.log_softmax(-1)
    rounded = model.bfloat16()(tokens, use_cache=False).logits.float().log_softmax(-1)
    errors = (rounded - exact).gather(-1, exact.topk(5).indices).abs()
    assert errors.max() < deviations.tolerance("bfloat16") / 2
