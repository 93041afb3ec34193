"""The families of multimodal twins that can be sent images, and what each one's processor needs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pytest_kvguard.domain import images
from pytest_kvguard.models import tiny
from pytest_kvguard.models.twins.layers import Config

# The last ids of the vocabulary are the processor's special tokens, and no text holds them.
FIRST_SPECIAL_TOKEN = tiny.VOCABULARY - 8
LIMITS = {"image": images.IN_A_PROMPT, "video": 0, "audio": 0}


@dataclass(frozen=True, kw_only=True)
class Family:
    """Class names are transformers'. A function takes the shrunk config of the tower."""

    processor: str
    parts: dict[str, tuple[str, Callable[[Config], Config]]]  # the processor's, with their settings
    tokens: dict[str, str]  # each special token, by the config's key for its id or else by a name
    replaced: str  # the key of the token that embeddings replace
    prompt: str  # what a client sends for one image
    size: Callable[[Config], tuple[int, int]]  # of each image. Not square, so that rows and columns differ
    tower: Callable[[Config, Config], Config]  # changes to it. It also takes the text's config
    settings: Callable[[Config], Config] = lambda _: {}
    tokenizer_names: dict[str, str] = field(default_factory=dict)  # attributes that the processor reads


def _qwen_settings(tower: Config) -> Config:
    side = tower["patch_size"] * tower["spatial_merge_size"]
    return {
        "patch_size": tower["patch_size"],
        "merge_size": tower["spatial_merge_size"],
        "temporal_patch_size": tower["temporal_patch_size"],
        "size": {"shortest_edge": 4 * side**2, "longest_edge": 24 * side**2},
    }


def _qwen_size(tower: Config) -> tuple[int, int]:
    side = tower["patch_size"] * tower["spatial_merge_size"]
    return 6 * side, 4 * side


def _gemma_settings(tower: Config) -> Config:
    return {key: tower[key] for key in ("patch_size", "pooling_kernel_size")} | {"max_soft_tokens": 70}


def _gemma_size(tower: Config) -> tuple[int, int]:
    side = tower["patch_size"] * tower["pooling_kernel_size"]
    return 10 * side, 7 * side


def _llama_settings(tower: Config) -> Config:
    return {"size": {"height": tower["image_size"], "width": tower["image_size"]}, "max_patches": 2}


_QWEN = Family(
    processor="Qwen3VLProcessor",
    parts={
        "image_processor": ("Qwen2VLImageProcessor", _qwen_settings),
        "video_processor": ("Qwen3VLVideoProcessor", _qwen_settings),
    },
    tokens={
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    replaced="image_token_id",
    prompt="<|vision_start|><|image_pad|><|vision_end|>",
    size=_qwen_size,
    tower=lambda tower, text: {
        "out_hidden_size": text["hidden_size"],
        "deepstack_visual_indexes": [0] if tower.get("deepstack_visual_indexes") else [],
    },
)
_GEMMA_4 = Family(
    processor="Gemma4Processor",
    parts={
        "image_processor": ("Gemma4ImageProcessor", _gemma_settings),
        "video_processor": ("Gemma4VideoProcessor", _gemma_settings),
        "feature_extractor": ("Gemma4AudioFeatureExtractor", lambda _: {}),
    },
    tokens={
        "image_token_id": "<|image|>",
        "video_token_id": "<|video|>",
        "audio_token_id": "<|audio|>",
        "boi_token_id": "<|image>",
        "eoi_token_id": "<image|>",
        "boa_token_id": "<|audio>",
        "eoa_token_index": "<audio|>",
    },
    tokenizer_names={
        "image_token": "<|image|>",
        "audio_token": "<|audio|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    replaced="image_token_id",
    prompt="<|image|>",
    size=_gemma_size,
    tower=lambda _tower, _text: {"default_output_length": 70},  # the least that its processor allows
)
_LLAMA_4 = Family(
    processor="Llama4Processor",
    parts={"image_processor": ("Llama4ImageProcessor", _llama_settings)},
    settings=lambda tower: {key: tower[key] for key in ("patch_size", "pixel_shuffle_ratio")},
    tokens={
        "image_token_index": "<|patch|>",
        "boi_token_index": "<|image_start|>",
        "eoi_token_index": "<|image_end|>",
        "image": "<|image|>",
        "next_tile": "<|tile_x_separator|>",
        "next_row": "<|tile_y_separator|>",
    },
    replaced="image_token_index",
    prompt="<|image|>",
    size=lambda tower: (2 * tower["image_size"], tower["image_size"]),
    tower=lambda tower, _text: {
        "image_size": 6 * tower["patch_size"],
        "intermediate_size": round(tower["hidden_size"] / tower["pixel_shuffle_ratio"] ** 2),
    },
)
FAMILIES = {
    "gemma4": _GEMMA_4,
    "llama4": _LLAMA_4,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
}


def family_of(config: Config) -> Family | None:
    has_no_tower = "vision_config" in config and config["vision_config"] is None
    return None if has_no_tower or "text_config" not in config else FAMILIES.get(config.get("model_type", ""))


def has_deep_features(config: Config) -> bool:
    """Whether an image also adds to later layers of the text model."""
    return bool((config.get("vision_config") or {}).get("deepstack_visual_indexes"))


def has_masks_by_layer(config: Config) -> bool:
    """Whether an image's tokens see each other in the windowed layers alone."""
    return (config.get("text_config") or {}).get("use_bidirectional_attention") == "vision"


def token_ids(family: Family) -> dict[str, int]:
    return {key: FIRST_SPECIAL_TOKEN + index for index, key in enumerate(family.tokens)}


def changes(family: Family, twin: Config, whole: Config) -> Config:
    """What makes a twin's tower fit its text. `whole` is the twin's config as its class completes it."""
    tower = twin["vision_config"] | family.tower(whole["vision_config"], whole["text_config"])
    return {key: token for key, token in token_ids(family).items() if key in whole} | {"vision_config": tower}
