"""The tokenizer of a Hugging Face repository."""

import codecs
import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from checkpoints_convert.errors import CheckpointError, first_line
from checkpoints_convert.files.local import map_file
from checkpoints_convert.files.repository import Repository
from checkpoints_convert.tokenizers.lazy_transformers import import_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Any one of these sets holds a whole vocabulary.
VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",))
COMPANIONS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
NAMED_TEMPLATES = "additional_chat_templates/"


def vocabulary_files(repository: Repository) -> tuple[str, ...]:
    return next((names for names in VOCABULARIES if repository.names.issuperset(names)), ())


def read_tokenizer(repository: Repository) -> "PreTrainedTokenizerBase":
    if not (vocabulary := vocabulary_files(repository)):  # transformers would make an empty tokenizer without complaint
        raise CheckpointError(f"{repository.label} has no tokenizer.json; pass tokenizer= to take one from elsewhere")
    companions = [name for name in repository.names if name in COMPANIONS or name.startswith(NAMED_TEMPLATES)]
    paths = repository.fetch(*vocabulary, *companions)
    map_file(paths[0]).close()  # names an empty file or a Git LFS pointer
    transformers = import_transformers()
    # A family's own class rebuilds the rules for splitting text, and so can depart from tokenizer.json (for
    # SmolLM2 it loses the splitting of digits). The generic class runs the file as it is written.
    loader = transformers.PreTrainedTokenizerFast if "tokenizer.json" in vocabulary else transformers.AutoTokenizer
    try:
        with _without_byte_order_marks(paths[0].parent) as folder:
            return loader.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise CheckpointError(
            f"cannot load the tokenizer of {repository.label} ({first_line(error)}); "
            "pass tokenizer= to take one from elsewhere"
        ) from error


@contextlib.contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """The folder, or a clean copy of its tokenizer. transformers takes the mark that some editors write for text."""
    patterns = (*itertools.chain(*VOCABULARIES), *COMPANIONS, f"{NAMED_TEMPLATES}*.jinja")
    files = {path.relative_to(folder): path.read_bytes() for pattern in patterns for path in folder.glob(pattern)}
    if not any(data.startswith(codecs.BOM_UTF8) for data in files.values()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for name, data in files.items():
            Path(copy, name).parent.mkdir(exist_ok=True)
            Path(copy, name).write_bytes(data.removeprefix(codecs.BOM_UTF8))
        yield Path(copy)
