"""The tokenizer of a Hugging Face repository."""

import codecs
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from checkpoints_convert.errors import CheckpointError, first_line
from checkpoints_convert.files.local import map_file, read_json
from checkpoints_convert.files.repository import Repository
from checkpoints_convert.tokenizers import ranked
from checkpoints_convert.tokenizers.lazy_transformers import import_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Any one of these sets holds a whole vocabulary.
VOCABULARIES = (
    ("tokenizer.json",),
    ("vocab.json", "merges.txt"),
    ("tokenizer.model",),
    ("tekken.json",),
    ("tiktoken.model", "tokenizer_config.json"),
)
COMPANIONS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
NAMED_TEMPLATES = "additional_chat_templates/"
# A multimodal model may have a template only for its processor, as Mistral Small 3.1 does.
PROCESSOR_TEMPLATE = "chat_template.json"


def vocabulary_files(repository: Repository) -> tuple[str, ...]:
    return next((names for names in VOCABULARIES if repository.names.issuperset(names)), ())


def read_tokenizer(repository: Repository) -> "PreTrainedTokenizerBase":
    if not (vocabulary := vocabulary_files(repository)):  # transformers would make an empty tokenizer without complaint
        raise CheckpointError(f"{repository.label} has no tokenizer.json; pass tokenizer= to take one from elsewhere")
    companions = [name for name in repository.names if name in COMPANIONS or name.startswith(NAMED_TEMPLATES)]
    paths = repository.fetch(*(names := list(dict.fromkeys([*vocabulary, *companions]))))
    map_file(paths[0]).close()  # names an empty file or a Git LFS pointer
    transformers = import_transformers()
    # A family's own class rebuilds the rules for splitting text, and so can depart from tokenizer.json (for
    # SmolLM2 it loses the splitting of digits). The generic class runs the file as it is written.
    is_generic = vocabulary[0] not in ("vocab.json", "tokenizer.model")
    loader = transformers.PreTrainedTokenizerFast if is_generic else transformers.AutoTokenizer
    files = dict(zip(names, paths, strict=True))
    roles = ranked.TEKKEN_ROLES if "tekken.json" in files else {}
    try:
        with _readable_folder(files) as folder:
            tokenizer = loader.from_pretrained(folder, local_files_only=True, trust_remote_code=False, **roles)
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise CheckpointError(
            f"cannot load the tokenizer of {repository.label} ({first_line(error)}); "
            "pass tokenizer= to take one from elsewhere"
        ) from error
    tokenizer.init_kwargs.pop("auto_map", None)  # Saved again, it would ask for code that is not there.
    if not tokenizer.chat_template and PROCESSOR_TEMPLATE in repository:
        tokenizer.chat_template = read_json(*repository.fetch(PROCESSOR_TEMPLATE)).text("chat_template", None)
    return tokenizer


@contextlib.contextmanager
def _readable_folder(files: dict[str, Path]) -> Iterator[Path]:
    """Their folder, or a copy with a tokenizer.json and no byte order marks, which transformers takes for text."""
    first = next(iter(files.values()))
    named = {NAMED_TEMPLATES + path.name: path for path in first.parent.glob(f"{NAMED_TEMPLATES}*.jinja")}
    contents = {name: path.read_bytes() for name, path in (files | named).items()}
    if contents.pop("tekken.json", None):
        contents["tokenizer.json"] = ranked.read_tekken(first).to_str().encode()
    elif contents.pop("tiktoken.model", None):
        contents["tokenizer.json"] = ranked.read_tiktoken(first, files["tokenizer_config.json"]).to_str().encode()
    elif not any(data.startswith(codecs.BOM_UTF8) for data in contents.values()):
        yield first.parent
        return
    with tempfile.TemporaryDirectory() as copy:
        for name, data in contents.items():
            Path(copy, name).parent.mkdir(exist_ok=True)
            Path(copy, name).write_bytes(data.removeprefix(codecs.BOM_UTF8))
        yield Path(copy)
