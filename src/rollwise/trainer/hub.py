"""Uploads an exported model to the Hugging Face hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from rollwise.errors import InputError, RunError

# An earlier upload's files, which `from_pretrained` might load in place of the new ones.
REPLACED = [
    "model*.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "adapter_config.json",
    "adapter_model.*",
]


def require_name_and_token(name: str) -> None:
    try:
        validate_repo_id(name)
    except ValueError as error:
        raise InputError(f"--push takes a repository, as USER/NAME. {error}") from None
    if huggingface_hub.get_token() is None:
        raise InputError("--push needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")


def open_repository(name: str, public: bool) -> str:
    """Creates it unless it exists, which also tests the token. Returns its full name."""
    try:
        api = huggingface_hub.HfApi()
        repository = api.create_repo(name, private=not public, exist_ok=True).repo_id
        is_public = not api.model_info(repository).private
    except Exception as error:  # the hub's client and its HTTP library raise types of their own
        raise InputError(
            f"--push: could not create or open {name}: {_cause(error)} Check the name, the connection, and that the "
            "token may write there (`hf auth whoami`)."
        ) from error
    if is_public and not public:
        raise InputError(f"--push: {repository} exists and is public. Add --public to upload there, or name another.")
    if public and not is_public:
        raise InputError(
            f"--public: {repository} exists and is private. Make it public on the hub, or leave out --public."
        )
    return repository


def upload(repository: str, folder: Path, files: list[str], checkpoint: str) -> str:
    """Uploads only `files`, in one commit. Returns the repository's address."""
    try:
        api = huggingface_hub.HfApi()
        api.upload_folder(
            repo_id=repository,
            folder_path=folder,
            allow_patterns=files,
            delete_patterns=REPLACED,
            commit_message=f"Upload {checkpoint} with rollwise",
        )
    except Exception as error:
        raise RunError(
            f"Could not upload to {repository}: {_cause(error)} {folder} is kept, and the same command tries again."
        ) from error
    return f"{api.endpoint}/{repository}"


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:400].rstrip(".") + "."
