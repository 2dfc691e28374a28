"""Finding a GGUF model's files, and the configuration that goes with them."""

from pathlib import Path

from vllm_hybrid_moe.checkpoint.config import CONFIG_FILE
from vllm_hybrid_moe.checkpoint.files import SMALL_FILES, model_folder
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.paths import expanded

NAME_THE_ORIGINAL = (
    "Give the original model's hub name or folder to `vllm serve` as --hf-config-path, or to "
    "`hybrid-moe prepare` or `plan` as --config."
)


def is_gguf(model: str | Path) -> bool:
    return str(model).lower().endswith(".gguf") and not expanded(model).is_dir()


def on_hub(model: str | Path) -> tuple[str, Path] | None:
    """The repository and the file that OWNER/NAME/FILE.gguf names. None for a local path."""
    path = expanded(model)
    if path.parent.is_dir():
        return None
    if path.is_absolute() or len(path.parts) < 3:
        raise HybridMoEError(f"There is no file {model}. On the hub, it is OWNER/NAME/FILE.gguf.")
    return "/".join(path.parts[:2]), Path(*path.parts[2:])


def config_folder(model: str | Path, config: str | Path | None) -> Path | None:
    """None if the file has to describe itself."""
    if config:
        return model_folder(config, SMALL_FILES)
    if not on_hub(model) and ((beside := expanded(model).parent) / CONFIG_FILE).exists():
        return beside
    return None
