"""Fetching a model from the Hugging Face Hub, or from the local cache."""

import os
import re
from contextlib import nullcontext, suppress
from pathlib import Path

from embedding_repair.core.checkpoint.contents import find_weights_entry, select_model_files
from embedding_repair.core.utils.errors import RepairError, get_first_line
from embedding_repair.core.utils.log import logger

# For the Hub's first response, with and without a cached copy to fall back on.
CACHED_TIMEOUT_SECONDS, UNCACHED_TIMEOUT_SECONDS = 3, 20


def fetch_model(name: str, revision: str | None) -> tuple[Path, list[str]]:
    """Return the snapshot directory, and the names of all files in the repository."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, HFValidationError

    try:
        config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    except HFValidationError as error:
        raise RepairError(f"{name} is neither a directory nor a valid Hub name.") from error
    cached, listing = Path(config).parent if isinstance(config, str) else None, []
    with suppress(CachedRepoTreeNotFoundError):
        listing = [file.path for file in hub.get_cached_repo_tree(name, revision=revision)]
    is_complete = cached and all(
        (cached / file).is_file() for file in select_model_files(cached, listing)
    )
    if cached and listing and is_complete and re.fullmatch(r"[0-9a-f]{40}", revision or ""):
        return cached, listing

    from httpx2 import HTTPError

    # Other programs cache a model without its card or license, which still makes a usable copy.
    is_usable = bool(cached and find_weights_entry(path.name for path in cached.iterdir()))
    try:
        return _download_snapshot(name, revision, is_cached=is_usable)
    except (HTTPError, ConnectionError, hub.errors.EntryNotFoundError) as error:
        reason = _describe_error(error, revision)
        if not (cached and is_usable):
            raise RepairError(f"{name} is not a directory, and {reason}") from error
        if not hub.is_offline_mode():
            logger.warning(f"Using the cached copy of {name}, as {reason}")
        return cached, listing


def _download_snapshot(
    name: str, revision: str | None, *, is_cached: bool
) -> tuple[Path, list[str]]:
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # The only call that takes a timeout, so it goes first.
    info = hub.HfApi().model_info(
        name,
        revision=revision,
        timeout=CACHED_TIMEOUT_SECONDS if is_cached else UNCACHED_TIMEOUT_SECONDS,
    )
    listing = [file.rfilename for file in info.siblings or ()]
    patterns, fetched_patterns = ["config.json"], list[str]()
    # Some files refer to further files.
    while patterns != fetched_patterns:
        with disable_progress_bars() if is_cached else nullcontext():
            directory = Path(
                hub.HfApi().snapshot_download(name, revision=revision, allow_patterns=patterns)
            )
        fetched_patterns, patterns = patterns, select_model_files(directory, listing) or patterns
    return directory, listing


def _describe_error(error: Exception, revision: str | None) -> str:
    from httpx2 import TimeoutException
    from huggingface_hub import errors

    reasons: dict[type[Exception], str] = {
        errors.GatedRepoError: "it is gated on the Hugging Face Hub. Accept its terms on its "
        "page there, then run `hf auth login`.",
        errors.RepositoryNotFoundError: "the Hugging Face Hub has no such model. Check the "
        "spelling or, if it is private, run `hf auth login`.",
        errors.RevisionNotFoundError: f"the Hugging Face Hub has no revision {revision!r} of it.",
        errors.OfflineModeIsEnabled: "HF_HUB_OFFLINE forbids fetching it from the Hub.",
        TimeoutException: "the Hugging Face Hub did not respond in time.",
    }
    cause = error.__cause__ or error
    for error_class, reason in reasons.items():
        if isinstance(error, error_class) or isinstance(cause, error_class):
            return reason
    return f"it could not be fetched from the Hugging Face Hub: {get_first_line(error)}"
