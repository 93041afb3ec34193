"""A vLLM plugin that adds the backend ACME_PAGE."""


def register() -> None:
    from vllm.v1.attention.backends.registry import register_backend

    register_backend("ACME_PAGE", "acme_attention.backend.AcmeBackend")
