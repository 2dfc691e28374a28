"""The types of language model that Transformers has, known without importing any."""

from transformers.models.auto import modeling_auto

CLASS_NAMES = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
)
# Those that run as another.
ALIASES = {"kimi_k2": "deepseek_v3"}


def runs_in_transformers(kind: object) -> bool:
    return kind in CLASS_NAMES or kind in ALIASES
