"""transformers in fp32. It runs in a process of its own: beside vLLM its rotary buffers come out wrong."""

import contextlib
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from pytest_kvguard.domain import images
from pytest_kvguard.domain.engine import Rounding
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.schedule import Adapter, Completion, Logprobs
from pytest_kvguard.models import cache_rounding, classes, half_products, variants
from pytest_kvguard.models.twins import build, processor
from pytest_kvguard.support.services import Beat

_TOP = 5
_LONGER_WINDOW = ("cohere2",)  # vLLM gives these one token more than transformers does, on purpose
_REMEMBERED_VALUES = 1 << 23


class _Source(NamedTuple):
    folder: str
    dtype: str
    adapter: Adapter | None
    weights: int


class Reference:
    """The service that scores an engine's tokens."""

    def __init__(self, beat: Beat) -> None:
        self._beat = beat
        self._remembered: dict[Any, torch.Tensor] = {}  # cases share many of their sequences

    def build_twin(self, real: dict[str, Any], folder: str, queries_per_kv_head: int) -> str | None:
        """Gives the reason, if it cannot."""
        transformers.logging.set_verbosity_error()
        try:
            build.build(real, Path(folder), queries_per_kv_head)
        except SetupError as error:
            return str(error)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # a config may hold anything, and each class refuses in its own way
            return f"its config, or the shrunk one, is refused with {type(error).__name__}: {error}"[:1000]
        return None

    def score(
        self,
        folder: str,
        completions: list[Completion],
        dtype: str = "float32",
        rounding: Rounding | None = None,
    ) -> list[Logprobs]:
        """Logprobs along each completion's own tokens, for the engine's top tokens and for ours."""
        return [self._score(folder, dtype, rounding, done) if done.tokens else [] for done in completions]

    def _score(self, folder: str, dtype: str, rounding: Rounding | None, done: Completion) -> Logprobs:
        self._beat()
        source = _Source(folder, dtype, done.adapter, done.weights)
        key = (source, rounding, (*done.prompt, *done.tokens[:-1]), len(done.tokens))
        if key not in self._remembered:
            if sum(rows.numel() for rows in self._remembered.values()) > _REMEMBERED_VALUES:
                self._remembered.clear()
            self._remembered[key] = _last_logprobs(*key)
        return [
            {
                token: row[token].item()
                for token in (*seen, *row.topk(_TOP).indices.tolist())
                if token < len(row)
            }
            for row, seen in zip(self._remembered[key], done.logprobs, strict=False)
        ]


@functools.lru_cache(maxsize=4)
def _model(source: _Source) -> Any:
    folder, dtype, adapter, weights = source
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text = config.get_text_config()
    if text.model_type in _LONGER_WINDOW:
        text.sliding_window += 1
    # Its quicker attention ignores a soft cap.
    attention = {"attn_implementation": "eager"} if getattr(text, "attn_logit_softcapping", None) else {}
    settings = {"config": config, "dtype": dtype, **attention}
    if adapter or weights:
        own_class: Any = type(_model(_Source(folder, dtype, None, 0)))  # an automatic one needs a folder
        changed = variants.merged(Path(folder), adapter, weights)
        model = own_class.from_pretrained(None, state_dict=changed, **settings).eval()
    else:
        model = classes.of(config).from_pretrained(folder, **settings).eval()
    for name, module in model.named_modules():
        if name.endswith(".indexer.k_norm"):
            module.register_forward_hook(functools.partial(_as_cached, model.config.qk_rope_head_dim))
    return model


def _as_cached(rotary_size: int, _norm: Any, _inputs: Any, keys: torch.Tensor) -> torch.Tensor:
    """vLLM keeps an indexer's keys in fp8, which moves the edge of the top-k. transformers does not.

    Its scales are powers of two, so they change no digit. The rotary part is yet to be turned.
    """
    rotary, plain = keys[..., :rotary_size], keys[..., rotary_size:]
    return torch.cat([rotary, plain.to(torch.float8_e4m3fn).to(keys.dtype)], dim=-1)


def _last_logprobs(
    source: _Source, rounding: Rounding | None, sequence: tuple[int, ...], count: int
) -> torch.Tensor:
    model = _model(source)
    inputs = {"input_ids": torch.tensor([sequence])}
    if images.are_in(sequence):
        inputs = processor.model_inputs(model, source.folder, sequence)
    widened = contextlib.nullcontext() if source.dtype == "float32" else half_products.Widened()
    with torch.no_grad(), cache_rounding.applied(model, rounding), widened:
        output = model(**inputs, use_cache=False, logits_to_keep=count)
    logits: torch.Tensor = output.logits
    return logits[0, -count:].float().log_softmax(-1)
