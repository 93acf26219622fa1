"""Finding the files that a `source` argument means."""

import dataclasses
import os
import re
from pathlib import Path
from typing import NamedTuple

from checkpoints_convert.errors import CheckpointError, some_of
from checkpoints_convert.files.hub import open_hub_repository
from checkpoints_convert.files.local import map_file, read_json
from checkpoints_convert.files.repository import Repository, open_folder

SourceLike = str | os.PathLike[str]

GGUF_NAME = re.compile(r"(?P<stem>.*?)(-\d{5}-of-(?P<parts>\d{5}))?(?P<suffix>\.gguf)", re.IGNORECASE)
# Vision projectors and importance matrices. A name with "imatrix" and a type such as IQ4_XS is a model made with one.
NO_MODEL = re.compile(r"mmproj|^(?!.*(?<![a-z])[it]?q\d).*imatrix", re.IGNORECASE)
# Small models and heads for speculative decoding.
DRAFT = re.compile(r"(^|[-._/])(draft|mtp|dflash|dspark|eagle3)($|[-._/])", re.IGNORECASE)
HUB_SOURCE = re.compile(r"(?P<repo>\w[\w.-]*(/[\w.-]+)?)(:(?P<tag>[\w.-]+)|/(?P<file>.+\.gguf))?", re.IGNORECASE)
MANIFEST = "qjax.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class Source(NamedTuple):
    """The files of one model.

    Attributes:
        gguf_names: The parts of a GGUF model, in order. Empty for any other layout.
        adapter: Holds a LoRA adapter that belongs on the model.
    """

    repository: Repository
    gguf_names: tuple[str, ...]
    name: str
    revision: str | None
    adapter: Repository | None = None


def resolve(source: SourceLike, revision: str | None, *, headers_only: bool = False) -> Source:
    """With `headers_only`, no weights are downloaded.

    As in transformers, an adapter goes on the model beside it in a folder, and otherwise on the base that it names:
    weights beside it on the Hub often have it merged in already.
    """
    repository, choice = locate(source, revision, headers_only=headers_only)
    adapter = repository if ADAPTER_CONFIG in repository and choice is None else None
    has_model = "config.json" in repository or MANIFEST in repository or bool(_gguf_models(repository))
    if adapter is not None and not (has_model and os.path.isdir(os.path.expanduser(source))):
        config = read_json(*adapter.fetch(ADAPTER_CONFIG))
        if config.text("base_model_name_or_path", "") or not has_model:
            source, revision = config.text("base_model_name_or_path"), config.text("revision", None)
            try:
                repository, choice = locate(source, revision, headers_only=headers_only)
            except (CheckpointError, ValueError) as error:
                raise CheckpointError(f"{adapter.label} is an adapter, whose base cannot be found: {error}") from error
    repository = dataclasses.replace(repository, names=repository.names.difference(ADAPTER_WEIGHTS))
    names = _choose(repository) if choice is None else choice
    return Source(repository, names, os.path.expanduser(source), revision, adapter)


def locate(
    source: SourceLike, revision: str | None, *, headers_only: bool = False
) -> tuple[Repository, tuple[str, ...] | None]:
    """The files, and the GGUF model among them if `source` picks one. A path wins over a Hub id of its spelling."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ValueError(f"source must be a Hub id or a path, not {source!r}")
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        if revision is not None:
            raise ValueError(f"revision={revision!r} applies to Hub repositories, but {path} is a local path")
        return (open_folder(path), None) if path.is_dir() else (open_folder(path.parent), _local_file(path))
    match = HUB_SOURCE.fullmatch(source) if isinstance(source, str) else None
    # "folder/model.gguf" has the form of a Hub id, but if the folder exists it is a mistyped path.
    if match is None or (GGUF_NAME.fullmatch(path.name) and os.path.isdir(path.parent)):
        raise CheckpointError(f"{path} does not exist")
    repository = open_hub_repository(match["repo"], revision, headers_only=headers_only)
    if match["file"]:
        return repository, _all_parts(match["file"])
    return repository, _choose_by_tag(repository, match["tag"]) if match["tag"] else None


def _local_file(path: Path) -> tuple[str, ...]:
    # Ollama names its files by their hashes.
    if not GGUF_NAME.fullmatch(path.name) and not (path.is_file() and map_file(path)[:4] == b"GGUF"):
        raise CheckpointError(f"{path} is not a GGUF file; for other formats, give the folder that holds config.json")
    return _all_parts(path.name)


def _choose(repository: Repository) -> tuple[str, ...]:
    if MANIFEST in repository:
        return ()
    # GGUF repositories often carry a config.json too, so the weights decide.
    models = _gguf_models(repository)
    if not models or any(
        name.endswith(".safetensors") or name.startswith("pytorch_model") for name in repository.names
    ):
        return ()
    if len(models) > 1:
        raise CheckpointError(
            f"{repository.label} holds several GGUF models; name one file, or add a tag such as ':Q4_K_M' "
            f"to a Hub id. It has {some_of(models.values(), 8)}"
        )
    return _all_parts(*models.values())


def _choose_by_tag(repository: Repository, tag: str) -> tuple[str, ...]:
    models = _gguf_models(repository)
    # No underscore may follow, so that Q4_K does not pick Q4_K_M.
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    matches = [name for stem, name in models.items() if pattern.search(stem)]
    if len(matches) > 1:
        raise CheckpointError(f"{tag} fits several files of {repository.label}; name one of {some_of(matches, 8)}")
    if not matches:
        others = f"it has {some_of(models.values(), 8)}" if models else "it has no GGUF files at all"
        raise CheckpointError(f"{repository.label} has no GGUF file for {tag}; {others}")
    return _all_parts(*matches)


def _gguf_models(repository: Repository) -> dict[str, str]:
    """One file of each model, by its name without the part number. Drafts count only where there is nothing else."""
    matches = filter(None, map(GGUF_NAME.fullmatch, sorted(repository.names, reverse=True)))
    models = {match["stem"]: match[0] for match in matches if not NO_MODEL.search(match["stem"])}
    return {stem: name for stem, name in models.items() if not DRAFT.search(stem)} or models


def _all_parts(name: str) -> tuple[str, ...]:
    match = GGUF_NAME.fullmatch(name)
    count = int(match["parts"] or 0) if match else 0
    if not match or not count:
        return (name,)
    return tuple(f"{match['stem']}-{part:05}-of-{count:05}{match['suffix']}" for part in range(1, count + 1))
