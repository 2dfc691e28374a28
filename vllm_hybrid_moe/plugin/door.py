"""What a request meets before the engine, where an error would end every other request too."""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from vllm_hybrid_moe.config import LEVEL_KEY, SECTION, Settings
from vllm_hybrid_moe.layout import LEVELS, USUAL_LEVEL

# The sizes of the samplers' tables, which only a worker checks.
MAX_TOKEN_IDS, MAX_STOP_TOKENS = 1024, 128
# Logits are divided and multiplied by it, in float32.
MAX_PENALTY = 1e30


def _require(holds: bool, parameter: str, advice: str) -> None:
    if not holds:
        raise VLLMValidationError(f"{parameter} {advice}.", parameter=parameter)


def _check_sampling(params: Any) -> None:
    for name in "logit_bias", "allowed_token_ids":
        fits = len(getattr(params, name) or ()) <= MAX_TOKEN_IDS
        _require(fits, name, f"can have at most {MAX_TOKEN_IDS} entries")
    _require(
        not params.min_tokens or len(params.all_stop_token_ids) <= MAX_STOP_TOKENS,
        "stop_token_ids",
        f"can have at most {MAX_STOP_TOKENS} entries beside min_tokens, the model's own included",
    )
    _require(
        1 / MAX_PENALTY <= params.repetition_penalty <= MAX_PENALTY,
        "repetition_penalty",
        f"must be from {1 / MAX_PENALTY:g} to {MAX_PENALTY:g}",
    )
    _require(-(2**63) <= (params.seed or 0) < 2**63, "seed", "must be a signed 64-bit number")


def _check_decoding(params: Any) -> None:
    """The engine checks them again as it decodes, and a failure there ends its input thread."""
    try:
        MsgpackDecoder(type(params)).decode(MsgpackEncoder().encode(params))
    except Exception as error:
        raise VLLMValidationError(f"{error} (with what the model's defaults add).") from None


def _level(extra: dict[str, Any], config: Any) -> str:
    # A bare name may be meant for a logits processor.
    bare = () if config.model_config.logits_processors else Settings.__annotations__
    for key in extra.keys() - {LEVEL_KEY}:
        is_ours = key in bare or str(key).lower().replace("-", "_").startswith(SECTION)
        _require(not is_ours, key, f"cannot be set for a request. Only {LEVEL_KEY} can")
    usual = Settings.from_additional_config(config.additional_config).quality
    level = str(extra.get(LEVEL_KEY, usual)).strip().lower()
    _require(level in LEVELS, LEVEL_KEY, f"must be one of {', '.join(LEVELS)}")
    return level


def admit(request: Any, config: Any) -> None:
    """Refuses or completes an EngineCoreRequest, whose parameters are its own copy."""
    params = request.sampling_params
    level = _level(extra := (params and params.extra_args) or {}, config)
    if params:
        _check_sampling(params)
        # Workers keep these as int32.
        params.max_tokens = min(params.max_tokens, config.model_config.max_model_len)
        params.min_tokens = min(params.min_tokens, params.max_tokens)
        if LEVEL_KEY in extra:
            params.extra_args = extra | {LEVEL_KEY: level}
        _check_decoding(params)
    # Each level has its own keys in the prefix cache.
    if level != USUAL_LEVEL or request.cache_salt:
        request.cache_salt = f"{level}:{request.cache_salt or ''}"
