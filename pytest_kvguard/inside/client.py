"""Sends requests to vLLM as its clients do: with adapters, salts, embeddings or images, or as streams."""

import copy
import itertools
from pathlib import Path
from typing import Any

from pytest_kvguard.domain import images
from pytest_kvguard.domain.schedule import Adapter, Request
from pytest_kvguard.inside import request_ids
from pytest_kvguard.inside.workers import Workers
from pytest_kvguard.models import id_tokenizer, pictures
from pytest_kvguard.models.twins import manifest
from pytest_kvguard.support.patching import need

TOP_LOGPROBS = 5


class Client:
    def __init__(self, llm: Any, workers: Workers, folder: Path) -> None:
        self._engine, self._workers, self._folder = llm.llm_engine, workers, folder
        self._config = self._engine.vllm_config.model_config
        self._image = manifest.image_layout(Path(self._config.model))
        self._serials = itertools.count()
        self._adapters: dict[str, tuple[Adapter, Any]] = {}  # by name, with vLLM's request for it
        self._adapter_ids = itertools.count(1)
        self._streams: dict[str, str] = {}  # the id that the scheduler knows, by the one that outputs have
        self.has_sent_images = False

    def add(self, name: str, prompt: list[int], adapter: Adapter | None = None, **sampling: Any) -> str:
        """A plain greedy request."""
        from vllm import SamplingParams

        request_id = request_ids.make(name, next(self._serials))
        parameters = SamplingParams(temperature=0, **sampling)
        self._engine.add_request(
            request_id, self._with_images(prompt), parameters, lora_request=self.load(adapter)
        )
        return request_id

    def submit(
        self, request: Request, prompt: list[int], transfer: dict[str, Any] | None, request_id: str | None
    ) -> str:
        request_id = request_id or request_ids.make(request.name, next(self._serials), request.n)
        self._engine.add_request(
            request_id,
            self._prompt(request, prompt),
            self._parameters(request, extra_args={"kv_transfer_params": transfer} if transfer else None),
            lora_request=self.load(request.adapter),
            priority=request.priority,
        )
        return request_id

    def stream(self, request: Request, tokens: list[int], request_id: str | None) -> str:
        """Opens a stream, or adds to the one with that id. Only AsyncLLM has a method for it."""
        from vllm.sampling_params import RequestOutputKind

        request_id = request_id or request_ids.make(request.name, next(self._serials))
        known_as = self._streams.setdefault(request_id, f"{request_id}-stream")
        piece = need(self._engine, "input_processor.process_inputs")(
            request_id=known_as,
            prompt=self._prompt(request, tokens),
            params=self._parameters(request, output_kind=RequestOutputKind.DELTA),
            supported_tasks=self._engine.get_supported_tasks(),
            lora_request=self.load(request.adapter),
            priority=request.priority,
            resumable=True,
        )
        piece.external_req_id = request_id
        need(self._engine, "output_processor.add_request")(piece, None, None, 0)
        # Both sides extend the prompt in place, and a core in this process would share the list.
        self._engine.engine_core.add_request(copy.deepcopy(piece))
        return request_id

    def close_streams(self) -> None:
        if self._streams:
            self._engine.abort_request(list(self._streams))
            self._streams.clear()

    def load(self, adapter: Adapter | None) -> Any:
        """As vLLM's server does it: a name that is loaded again is unloaded first, and gets a new id."""
        from vllm.lora.request import LoRARequest

        from pytest_kvguard.models import variants

        if adapter is None:
            return None
        earlier, loaded = self._adapters.get(adapter.name, (None, None))
        if earlier == adapter:
            return loaded
        number = next(self._adapter_ids)
        if loaded:
            self._engine.remove_lora(loaded.lora_int_id)
        path = loaded.lora_path if loaded else str(self._folder / f"adapter-{number}")
        variants.write_adapter(Path(self._config.model), adapter, Path(path))
        loaded = LoRARequest(adapter.name, number, path)
        self._adapters[adapter.name] = adapter, loaded
        return loaded

    def _prompt(self, request: Request, tokens: list[int]) -> dict[str, Any]:
        import torch

        prompt = self._with_images(tokens)
        if request.embedded:
            embeddings = torch.tensor(self._workers.embed(tokens), dtype=self._config.dtype, device="cpu")
            prompt = {"prompt_embeds": embeddings}
        if request.salt is not None:
            prompt["cache_salt"] = request.salt
        return prompt

    def _with_images(self, tokens: list[int]) -> dict[str, Any]:
        if not self._image or not images.are_in(tokens):
            return {"prompt_token_ids": list(tokens)}
        self.has_sent_images = True
        return {
            "prompt_token_ids": self._image.as_sent(tokens),
            "multi_modal_data": {"image": pictures.of_prompt(self._image, tokens)},
        }

    def _parameters(self, request: Request, **more: Any) -> Any:
        from vllm import SamplingParams

        sampling = {"n": request.n, "temperature": 1, "seed": 0} if request.n > 1 else {"temperature": 0}
        return SamplingParams(
            max_tokens=request.max_tokens,
            logprobs=TOP_LOGPROBS,
            prompt_logprobs=TOP_LOGPROBS if request.prompt_logprobs else None,
            ignore_eos=True,
            detokenize=not self._config.skip_tokenizer_init,
            allowed_token_ids=list(request.allowed_token_ids) if request.allowed_token_ids else None,
            **sampling,
            **_stopping(request),
            **_structured_output(request),
            **more,
        )


def _structured_output(request: Request) -> dict[str, Any]:
    from vllm.sampling_params import StructuredOutputsParams

    if not request.grammar:
        return {}
    pattern = id_tokenizer.pattern(request.grammar, request.max_tokens)
    return {"structured_outputs": StructuredOutputsParams(regex=pattern)}


def _stopping(request: Request) -> dict[str, Any]:
    """It is allowed only one token, so it stops at that, or at so many of it."""
    from vllm import sampling_params

    if request.stop_after is None:
        return {}
    if request.stop_after == 1:
        return {"stop_token_ids": list(request.allowed_token_ids or ())}
    detection = need(sampling_params, "RepetitionDetectionParams")
    return {
        "repetition_detection": detection(
            max_pattern_size=request.longest_pattern, min_count=request.stop_after
        )
    }
