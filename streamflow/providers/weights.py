"""Finds a local model's files: in a folder, in the Hugging Face cache, or on the hub."""

from pathlib import Path

from streamflow.errors import ConfigError, MissingExtraError

# Weights, configuration and the tokenizer. Code and pickled checkpoints are never fetched.
_FILES = ["*.safetensors", "*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def download(name: str) -> Path:
    """The folder of a model, given as a folder or by its Hugging Face name. It blocks while it downloads.

    A model that is known to be whole in the cache is used as it is, with no network call.
    """
    name = name.removeprefix("local:")
    if name and (folder := Path(name).expanduser()).is_dir():
        return folder.absolute()
    try:
        from huggingface_hub import get_cached_repo_tree, snapshot_download
        from huggingface_hub.errors import CachedRepoTreeNotFoundError
    except ImportError:
        raise MissingExtraError("a local: model", "local") from None
    try:
        try:
            # Without the list of its files, a model would pass as whole when another library had cached a part of it.
            get_cached_repo_tree(name)
            return Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=True))
        except (CachedRepoTreeNotFoundError, FileNotFoundError):
            return Path(snapshot_download(name, allow_patterns=_FILES))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{name!r} is neither a folder nor a Hugging Face model that can be downloaded; "
            "check the name, the network and, for a gated model, HF_TOKEN"
        ) from error


def template_takes_tools(folder: Path) -> bool:
    """Whether the model's chat template has it write calls in <tool_call> tags, as those of Qwen and SmolLM3 do."""
    files = [*folder.glob("chat_template.*"), *folder.glob("tokenizer_config.json")]
    return any(b"<tool_call>" in file.read_bytes() for file in files)
