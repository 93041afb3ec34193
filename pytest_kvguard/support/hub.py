"""The Hugging Face hub, for models and data alike."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_kvguard.domain.errors import SetupError

# For a first question with a deadline: listings and downloads keep retrying a hub that is not there.
ANSWER_SECONDS = 10


def is_name(model: str) -> bool:
    """Whether it has the form owner/model, and cannot be meant as a path."""
    return model.count("/") == 1 and not model.startswith((".", "/", "~"))


@contextlib.contextmanager
def client(wanted: str, remedy: str) -> Iterator[Any]:
    """The hub's library, kept quiet, with its errors put in terms of what was wanted."""
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield huggingface_hub
    except Exception as error:  # the hub's errors come from several libraries
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"Cannot get {wanted} from the hub ({cause}). {remedy}") from None


def model_client(model: str) -> contextlib.AbstractContextManager[Any]:
    remedy = "Check its name and your access (hf auth login), or give a local folder."
    return client(f"the model {model!r}", remedy)


@functools.cache
def download(model: str, patterns: tuple[str, ...]) -> Path:
    """The folder that holds the model's files of those patterns."""
    with model_client(model) as hub:
        path = hub.snapshot_download(model, allow_patterns=list(patterns), ignore_patterns="*/*")
    return Path(str(path))
