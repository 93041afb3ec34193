"""A twin's weights keep one lost write loud, whatever its layers do to their outputs."""

import pytest
import torch
import transformers

from pytest_kvguard.models.twins import build

LOST, PROMPT = 20, 63  # the lost token has left every window
COMMON = {"head_dim": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 12}
FIVE_WINDOWS_TO_ONE = {
    "layer_types": [*["sliding_attention"] * 5, "full_attention"] * 2,
    "sliding_window": 1024,
}
CONFIGS = {
    "plain": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "tied-and-normed": {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        **FIVE_WINDOWS_TO_ONE,
    },
    "normed": {"model_type": "olmo3", "architectures": ["Olmo3ForCausalLM"], **FIVE_WINDOWS_TO_ONE},
}


def last_logprobs(model, tokens, spoil=False):
    cache = transformers.DynamicCache()
    model(tokens[:, :PROMPT], past_key_values=cache)
    if spoil:
        for layer in cache.layers:
            for cached in (layer.keys, layer.values):
                cached[:, :, LOST] = 4 * torch.randn_like(cached[:, :, LOST])
    return model(tokens[:, PROMPT:], past_key_values=cache).logits.float().log_softmax(-1)


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_a_lost_write_is_far_above_the_noise(name, tmp_path):
    build.build(COMMON | CONFIGS[name], tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.manual_seed(0)
    tokens = torch.randint(3, 512, (4, PROMPT + 3))
    exact = last_logprobs(model, tokens)
    top = exact.topk(5).indices
    signals = (last_logprobs(model, tokens, spoil=True) - exact).gather(-1, top).abs().amax((1, 2))
    noise = (last_logprobs(model.bfloat16(), tokens) - exact).gather(-1, top).abs().max()
    assert signals.min() > 5 * noise
    assert (top[..., 0] == tokens[:, PROMPT:]).float().mean() < 0.5
