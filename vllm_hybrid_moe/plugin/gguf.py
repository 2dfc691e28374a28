"""vLLM reads no GGUF file, so it gets a folder as the model, and the file as its weights."""

from typing import Any

from vllm_hybrid_moe.checkpoint.gguf_folder import GENERATION_FILE
from vllm_hybrid_moe.checkpoint.gguf_hub import folder_for_vllm, headers_of
from vllm_hybrid_moe.checkpoint.gguf_paths import is_gguf
from vllm_hybrid_moe.errors import HybridMoEError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json")


def point_at_small_files(args: Any) -> None:
    """`args` are EngineArgs. The weights are fetched later, once the flags have been checked."""
    if not is_gguf(name := str(args.model)):
        return
    if str(args.spec_method or (args.speculative_config or {}).get("method")).endswith("mtp"):
        raise HybridMoEError(
            "The prediction layers of a GGUF file are not read. Leave --speculative-config and "
            "--spec-method out, or serve the model's safetensors."
        )
    checkpoint = headers_of(name, args.revision, args.hf_config_path, args.download_dir)
    checkpoint.check_convertible()
    if not args.tokenizer and any((checkpoint.folder / file).exists() for file in _VOCABULARIES):
        args.tokenizer = str(checkpoint.folder)
    if args.generation_config == "auto" and (checkpoint.folder / GENERATION_FILE).exists():
        args.generation_config = str(checkpoint.folder)
    needs_tokenizer = not (args.tokenizer or args.skip_tokenizer_init)
    args.model = str(folder_for_vllm(checkpoint, needs_tokenizer))
    args.model_weights, args.hf_config_path = name, None
    args.served_model_name = args.served_model_name or name
