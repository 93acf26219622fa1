"""The record of how these folders were made. Never remake them: they stand for users' old folders.

Each is the case of that name in `tests/families`, whose reference comes from transformers or llama.cpp.
"""

import tempfile
from pathlib import Path

import qjax
from tests.families.test_family_parity import DATA, source
from tests.families.test_saved_versions import SAVED

if __name__ == "__main__":
    for name in SAVED[2]:
        with tempfile.TemporaryDirectory() as scratch:
            qjax.load(source(name, Path(scratch)), tokenizer=str(DATA / "gemma3.gguf")).save(
                Path(__file__).parent / name
            )
