"""Downloads from the Hugging Face Hub, into the cache that its own tools use."""

import errno
import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import huggingface_hub

from mlx_runner.checkpoints import hub_cache
from mlx_runner.checkpoints.folder import TOKENIZERS, Checkpoint, weight_files
from mlx_runner.checkpoints.gguf.parts import part_names
from mlx_runner.checkpoints.hub_cache import HubName
from mlx_runner.errors import LoadError
from mlx_runner.printable import printable

log = logging.getLogger("mlx_runner")

SETTINGS_FILES = ["*.json", "chat_template.jinja", *TOKENIZERS]


def download(name: HubName) -> Path:
    """The model's folder, or its first GGUF file."""
    log.info("Downloading %s", name)
    with _explained(name.repository):
        files = huggingface_hub.HfApi().list_repo_files(name.repository)
        has_safetensors = any(file.endswith(".safetensors") for file in files)
        if name.tag or (hub_cache.gguf_tags(files) and not has_safetensors):
            parts = [_fetch(name, part) for part in part_names(_choose_gguf(name, files))]
            return parts[0]
        # Weights come last, so that an unsupported model is refused early, and so that their
        # presence proves the download whole.
        settings = huggingface_hub.snapshot_download(
            name.repository, allow_patterns=SETTINGS_FILES, ignore_patterns="*/*"
        )
        folder = Checkpoint.open(Path(str(settings))).path
        for path in weight_files(folder):
            _fetch(name, path.name)
        return folder


def _choose_gguf(name: HubName, files: list[str]) -> str:
    file = hub_cache.gguf_with_tag(files, name.tag) if name.tag else hub_cache.usual_gguf(files)
    if file:
        return file
    if tags := hub_cache.gguf_tags(files):
        problem = f"has no GGUF tagged {name.tag}" if name.tag else "holds several GGUFs"
        raise LoadError(
            f"{name.repository} {problem}. Add a colon and one of these: {', '.join(tags)}."
        )
    raise LoadError(f"{name.repository} holds no GGUF, so it takes no tag.")


def _fetch(name: HubName, file: str) -> Path:
    """The Hub's library starts a broken download anew, so we fill its blob and it does the rest."""
    if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
        raise LoadError(f"{name.repository} lists a file outside itself: {file}.")
    url = huggingface_hub.hf_hub_url(name.repository, file)
    remote = huggingface_hub.get_hf_file_metadata(url)
    if remote.size and re.fullmatch("[0-9a-f]{64}", remote.etag or ""):  # Large files have these.
        blob = name.folder / "blobs" / str(remote.etag)
        lock = name.folder.parent / ".locks" / name.folder.name / f"{blob.name}.lock"
        for folder in (blob.parent, lock.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with huggingface_hub.utils.WeakFileLock(lock):  # type: ignore[attr-defined]
            if not blob.exists():
                _resume(url, remote.location, remote.size, blob, file)
    return Path(huggingface_hub.hf_hub_download(name.repository, file))


def _resume(url: str, location: str, size: int, blob: Path, file: str) -> None:
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers()
    if urlsplit(location).netloc != urlsplit(url).netloc:  # The token is for the Hub alone.
        headers.pop("authorization", None)
    draft = blob.with_suffix(".incomplete")
    with draft.open("a+b") as content:
        if content.tell() < size:
            http_get(
                location,
                content,
                resume_size=content.tell(),
                headers=headers,
                expected_size=size,
                displayed_filename=printable(file),
            )
        content.seek(0)
        is_sound = hashlib.file_digest(content, "sha256").hexdigest() == blob.name
    if not is_sound:
        draft.unlink()
        raise LoadError(f"{file} arrived damaged: its SHA-256 is wrong. Try again.")
    draft.replace(blob)


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except LoadError:
        raise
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
        if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
            advice = ""
        raise LoadError(f"Cannot download {repository}: {reason.rstrip('.')}.{advice}") from None
