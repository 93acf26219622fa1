"""Repositories on the Hugging Face Hub, or what its cache holds of them when the Hub is out of reach."""

import contextlib
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import huggingface_hub
from huggingface_hub import errors as hub_errors

from checkpoints_convert.errors import CheckpointError, first_line
from checkpoints_convert.files.repository import Repository
from checkpoints_convert.files.weight_file import WeightFile

LISTING_TIMEOUT_SECONDS = 10
REQUEST_BYTES = 2**20
# HTTPError is the base class of whichever HTTP client this release of huggingface_hub uses.
HUB_FAILURES = (OSError, hub_errors.HTTPError, hub_errors.XetDownloadError)


def open_hub_repository(repo_id: str, revision: str | None, *, headers_only: bool) -> Repository:
    try:
        info = huggingface_hub.model_info(repo_id, revision=revision, timeout=LISTING_TIMEOUT_SECONDS)
    except hub_errors.HFValidationError as error:
        raise CheckpointError(f"{repo_id!r} is neither an existing path nor a valid Hub id") from error
    except HUB_FAILURES as error:
        cached = _cached_copy(repo_id, revision)
        if cached is None:
            raise _explain(error, repo_id, revision) from error
        return cached

    def download(name: str) -> Path:
        with _explained(repo_id, revision, name):
            # Asking by `revision`, not by commit, makes the cache record which commit it names, for offline use.
            return Path(huggingface_hub.hf_hub_download(repo_id, name, revision=revision))

    names = frozenset(file.rfilename for file in info.siblings or ())
    open_remote = functools.partial(_remote_file, repo_id, info.sha) if headers_only else None
    return Repository(repo_id, names, download, open_remote)


def _remote_file(repo_id: str, commit: str | None, name: str) -> WeightFile:
    """A file that is read by requests for ranges of bytes."""
    hub, path = huggingface_hub.HfFileSystem(), f"{repo_id}/{name}"

    @contextlib.contextmanager
    def open_stream() -> Iterator[IO[bytes]]:
        with _explained(repo_id, commit, name), hub.open(path, "rb", revision=commit, cache_type="none") as remote:
            yield io.BufferedReader(remote, REQUEST_BYTES)

    with _explained(repo_id, commit, name):
        return WeightFile(Path(path), hub.info(path, revision=commit)["size"], commit, open_stream)


@contextlib.contextmanager
def _explained(repo_id: str, revision: str | None, name: str) -> Iterator[None]:
    try:
        yield
    except HUB_FAILURES as error:
        raise _explain(error, repo_id, revision, name) from error


def _cached_copy(repo_id: str, revision: str | None) -> Repository | None:
    try:
        # With no pattern allowed, a snapshot that holds only the files that qjax needs still counts as complete.
        folder = Path(
            huggingface_hub.snapshot_download(repo_id, revision=revision, local_files_only=True, allow_patterns=[])
        )
    except hub_errors.LocalEntryNotFoundError:
        return None
    names = frozenset(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return Repository(f"the cached copy of {repo_id} (the Hub is not available)", names, folder.joinpath)


def _explain(error: Exception, repo_id: str, revision: str | None, name: str | None = None) -> CheckpointError:
    if isinstance(error, hub_errors.GatedRepoError):
        return CheckpointError(
            f"{repo_id} is gated: ask for access at https://huggingface.co/{repo_id}, then run `hf auth login`"
        )
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return CheckpointError(
            f"{repo_id} is neither an existing path nor a repository on the Hub; if it is private, run `hf auth login`"
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return CheckpointError(f"{repo_id} has no revision {revision!r}")
    # A failed download is reported as a miss in the cache, with the real reason as its cause.
    reason = first_line((error.__cause__ or error) if isinstance(error, hub_errors.LocalEntryNotFoundError) else error)
    if name is not None:
        return CheckpointError(f"cannot download {name} from {repo_id}: {reason}")
    return CheckpointError(f"{repo_id} is not a local path or in the cache, and the Hub is not available: {reason}")
