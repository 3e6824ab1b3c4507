"""Models on the Hugging Face Hub. One that is already downloaded needs no network."""

import logging
from pathlib import Path

import huggingface_hub

from mlx_runner.checkpoints.folder import TOKENIZERS, Checkpoint, tokenizer_file, weight_files
from mlx_runner.errors import LoadError

log = logging.getLogger("mlx_runner")

SETTINGS_FILES = ["*.json", "chat_template.jinja", *TOKENIZERS]


def downloaded(repository: str) -> Path | None:
    config = huggingface_hub.try_to_load_from_cache(repository, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    is_whole = tokenizer_file(folder) and all(path.exists() for path in weight_files(folder))
    return folder if is_whole else None


def download(repository: str) -> Path:
    log.info("Downloading %s", repository)
    # Weights come last, so that an unsupported model is refused early, and so that their
    # presence proves the download whole.
    folder = _fetch(repository, SETTINGS_FILES)
    Checkpoint.open(folder)
    return _fetch(repository, [path.name for path in weight_files(folder)])


def _fetch(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors

    try:
        folder = huggingface_hub.snapshot_download(
            repository, allow_patterns=patterns, ignore_patterns="*/*"
        )
    except errors.GatedRepoError:
        raise LoadError(
            f"{repository} is gated. Request access at https://huggingface.co/{repository}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise LoadError(
            f"{repository} is neither a folder here nor a repository on the Hugging Face Hub. "
            "If it is private, log in with `hf auth login`."
        ) from None
    except Exception as error:  # The HTTP client's errors have no base in common with the Hub's.
        cause = error.__cause__ or error
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        advice = " Check the network connection."
        if isinstance(error, OSError) and error.filename:
            advice = ""
        raise LoadError(f"Cannot download {repository}: {reason.rstrip('.')}.{advice}") from None
    return Path(str(folder))
