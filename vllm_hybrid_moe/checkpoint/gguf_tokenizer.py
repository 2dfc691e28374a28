"""The tokenizer that a GGUF file describes.

Transformers' own conversion has no normaliser, takes an unknown way of splitting for GPT-2's, and
cuts DeepSeek's control tokens into pieces. Tokens follow the original model where llama.cpp does
not: spaces before a digit (refact), capitals within a word (kimi-k2), and a leading space.
"""

from pathlib import Path
from typing import Any, NamedTuple

from vllm_hybrid_moe.checkpoint.gguf_config import as_written
from vllm_hybrid_moe.checkpoint.gguf_file import GgufFile
from vllm_hybrid_moe.errors import HybridMoEError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
# The bytes and some markers. A larger vocabulary has words, which only merges can reach.
_MOST_UNMERGED = 512
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file has room for three tokens that end an answer, and its converter seldom fills it.
_ENDINGS = {"<|endoftext|>", "<|im_end|>", "<|return|>", "<|call|>", "<|user|>", "<|observation|>"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_NUMBER = r"\p{N}{1,3}"


def _cased_words(without: str = "") -> str:
    upper, lower = (
        rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    return f"{_LEAD}{upper}*{lower}+{_SUFFIX}?|{_LEAD}{upper}+{lower}*{_SUFFIX}?"


class _Splitting(NamedTuple):
    # Applied in turn. With none, text is split as GPT-2 splits it.
    patterns: tuple[str, ...] = ()
    # Text is brought to Unicode's form NFC first.
    composes: bool = False
    # A word that is a token is taken whole, whatever the merges say.
    whole_words: bool = False
    # The converter takes the marks of tool calls for control tokens, which no parser would see.
    shows_tools: bool = False


def _any_of(*patterns: str) -> tuple[str]:
    return ("|".join([*patterns, _SPACES]),)


_O200K = _any_of(_cased_words(), _NUMBER, r" ?[^\s\p{L}\p{N}]+[\r\n/]*")
_GLM = _Splitting(_any_of(_SUFFIX, _LEAD + r"\p{L}+", _NUMBER, _SIGNS), whole_words=True)
_DEEPSEEK = _any_of(
    r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*"
)
# By tokenizer.ggml.pre.
_SPLITTINGS = {
    # llama.cpp also sets each digit apart here, which Granite's own tokenizer does not.
    "refact": _Splitting(),
    "olmo": _Splitting(composes=True),
    "qwen2": _Splitting(_any_of(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS), composes=True),
    "qwen35": _Splitting(
        _any_of(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
        composes=True,
    ),
    "glm4": _GLM,
    "glm5": _GLM,
    "gpt-4o": _Splitting(_O200K, whole_words=True),
    "minimax-m2": _Splitting(_O200K, composes=True),
    "deepseek-v3": _Splitting(
        (_NUMBER, "[\u4e00-\u9fa5\u3040-\u30ff]+", *_DEEPSEEK), shows_tools=True
    ),
    "kimi-k2": _Splitting(
        _any_of(r"\p{Han}+", _cased_words(r"&&[^\p{Han}]"), _NUMBER, _SIGNS),
        whole_words=True,
        shows_tools=True,
    ),
}


def _byte_level(vocabulary: dict[str, int], merges: list[str], splitting: _Splitting) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    pairs = [merge.partition(" ")[::2] for merge in merges]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=splitting.whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: dict[str, int], scores: list[float], adds_space: bool) -> Any:
    from transformers import LlamaTokenizer
    from transformers.tokenization_utils_base import generate_merges

    merges = generate_merges(vocabulary, dict(zip(vocabulary, scores, strict=True)))
    return LlamaTokenizer(vocabulary, merges, add_prefix_space=adds_space).backend_tokenizer


def _backend(file: GgufFile, tokens: list[str]) -> Any:
    from tokenizers import AddedToken

    fields, array = file.header.fields, file.header.array
    kind, way = fields.get("tokenizer.ggml.model"), fields.get("tokenizer.ggml.pre", "")
    vocabulary, splitting = {token: n for n, token in enumerate(tokens)}, _Splitting()
    if kind == "llama":
        adds_space = fields.get("tokenizer.ggml.add_space_prefix", True)
        tokenizer = _sentencepiece(vocabulary, array("tokenizer.ggml.scores"), adds_space)
    elif kind == "gpt2" and way in _SPLITTINGS:
        splitting = _SPLITTINGS[way]
        merges, uses = array("tokenizer.ggml.merges"), array("tokenizer.ggml.token_type")
        if not merges and uses.count(_NORMAL) > _MOST_UNMERGED:
            raise file.underivable("tokenizer", "has no merges")
        tokenizer = _byte_level(vocabulary, merges, splitting)
    else:
        raise file.underivable("tokenizer", f"has one of the unknown kind {kind!r}, {way!r}")
    added = []
    for token, use in zip(tokens, array("tokenizer.ggml.token_type"), strict=True):
        if use in (_UNKNOWN, _CONTROL, _USER_DEFINED):
            is_shown = use == _USER_DEFINED or (splitting.shows_tools and "tool" in token)
            added.append(AddedToken(token, normalized=False, special=not is_shown))
    tokenizer.add_tokens(added)
    return tokenizer


def _chat_template(file: GgufFile) -> str | dict[str, str] | None:
    key, fields = "tokenizer.chat_template", file.header.fields
    named = {name: fields[f"{key}.{name}"] for name in file.header.array(f"{key}s")}
    if named and key in fields:
        named["default"] = fields[key]
    return named or fields.get(key)


def save_tokenizer(file: GgufFile, folder: Path) -> None:
    from transformers import PreTrainedTokenizerFast

    fields, tokens = file.header.fields, file.header.array("tokenizer.ggml.tokens")
    ids = {role: fields.get(f"tokenizer.ggml.{key}_token_id") for role, key in _ROLES.items()}
    is_sentencepiece = fields.get("tokenizer.ggml.model") == "llama"
    try:
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=_backend(file, tokens),
            chat_template=_chat_template(file),
            add_bos_token=fields.get("tokenizer.ggml.add_bos_token", is_sentencepiece),
            add_eos_token=fields.get("tokenizer.ggml.add_eos_token", False),
            clean_up_tokenization_spaces=False,
            **{f"{role}_token": tokens[n] for role, n in ids.items() if n is not None},
        )
    except HybridMoEError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise file.underivable("tokenizer", f"has a damaged one ({error})") from None
    # Named templates would go in a subfolder, which `prepare` does not copy.
    tokenizer.save_pretrained(folder, save_jinja_files=False)


def generation_config(file: GgufFile) -> dict[str, Any]:
    fields, array = file.header.fields, file.header.array
    stated = (fields.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom"))
    tokens = zip(array("tokenizer.ggml.tokens"), array("tokenizer.ggml.token_type"), strict=False)
    known = (n for n, (token, use) in enumerate(tokens) if use == _CONTROL and token in _ENDINGS)
    endings = [n for n in dict.fromkeys([*stated, *known]) if n is not None]
    found = {name: fields.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    sampling = {name: as_written(value) for name, value in found.items() if value is not None}
    return {"eos_token_id": endings or None, "do_sample": bool(sampling), **sampling}
