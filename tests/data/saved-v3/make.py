"""The record of how these files were made. Never remake them: they stand for users' old folders.

Each folder is the case of that name in `tests/families`, whose reference comes from transformers or llama.cpp.
`qwen3_5-head` is the GGUF file of `tests/qjax/drafting/data`, with its head for drafting.
`specs.json` has only the specs, of more models, so that between them every field is used.
"""

import json
import tempfile
from pathlib import Path

import qjax
from checkpoints_convert import load_checkpoint
from checkpoints_convert.formats.saved.config import write_config
from qjax.loading import from_checkpoint
from tests.families import tiny_models
from tests.families.test_family_parity import DATA, source
from tests.families.test_saved_versions import GENERATION, SAVED, SPECS, VERSION_3

if __name__ == "__main__":
    for name in SAVED[3]:
        with tempfile.TemporaryDirectory() as scratch:
            path, case = source(name, Path(scratch)), tiny_models.CASES.get(name)
            Path(scratch, "generation_config.json").write_text(json.dumps(GENERATION))
            llm = qjax.load(path, tokenizer=str(DATA / "gemma3.gguf"), max_model_len=case and case.max_model_len)
            llm.save(VERSION_3 / name)
    with_head = load_checkpoint(DATA.parent / "qjax" / "drafting" / "data" / "qwen3_5.gguf")
    from_checkpoint(with_head, None).save(VERSION_3 / "qwen3_5-head")
    lines = (f"{json.dumps(name)}: {json.dumps(write_config(config))}" for name, config in SPECS.items())
    (VERSION_3 / "specs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
