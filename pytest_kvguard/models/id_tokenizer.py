"""A tokenizer for generated models, whose words are their tokens' ids. A grammar needs one."""

import json
from collections.abc import Sequence
from pathlib import Path

from pytest_kvguard.models import tiny

FILES = _WORDS, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_END_OF_TEXT = 2
_PAST_ANY_DRAFTS = 64


def _word(token: int) -> str:
    """None starts with another, so a text has just one spelling in tokens."""
    return f"<{token}>"


def pattern(tokens: Sequence[int], outputs: int) -> str:
    """A regular expression that allows just those tokens. It goes on past the outputs, to allow no end."""
    return f"({'|'.join(map(_word, tokens))}){{{outputs + _PAST_ANY_DRAFTS}}}"


def is_same(tokenizer: object) -> bool:
    return getattr(tokenizer, "eos_token", None) == _word(_END_OF_TEXT)


def save(folder: Path) -> None:
    import tokenizers

    vocabulary = {_word(token): token for token in range(tiny.VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=_word(0)))
    tokenizer.save(str(folder / _WORDS))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _word(_END_OF_TEXT)}
    (folder / _CONFIG).write_text(json.dumps(config))
