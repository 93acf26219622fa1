"""Records how llama.cpp encodes a text under each pre-tokenizer's name.

It needs `llama-tokenize` on the PATH. For Kimi, whose pattern llama.cpp only comes near, it records tiktoken.
"""

import base64
import json
import subprocess
import tempfile
from pathlib import Path

import gguf
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from checkpoints_convert.tokenizers.pre_tokenizers import PRE_TOKENIZERS

RECORD = Path(__file__).parent / "data" / "pre-tokenizers.json"
TEXT = (
    "I'M sure they'll say camelCase, don't you?  1234567 + 89 = x^2 (`a`|~b) ./usr/bin/\n\n \n\tdef f():\r\n"
    "   return 'São' #tag ¿qué?\n/ a\u0301b x\u200cy Привет, мир… 你好。世界かな 한국어"
    " नमस्ते। \u0562\u0561 ½ 🦙!\nOK whole  "
)


def vocabulary():
    """Its merges run across every boundary, so that any other cut gives other ids. " whole" has no merge."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=1000, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator([TEXT[start : start + 2] for start in range(len(TEXT))], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"tokens": [*model["vocab"], "Ġwhole"], "merges": [" ".join(pair) for pair in model["merges"]]}


def ranked_lines(record):
    """The vocabulary as a tiktoken.model, with the other bytes after it."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokens = dict.fromkeys([*record["tokens"], *byte_of])
    return [b"%s %d" % (base64.b64encode(bytes(map(byte_of.get, token))), rank) for rank, token in enumerate(tokens)]


def tiktoken_ids(record, pattern):
    import tiktoken

    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, ranked_lines(record))}
    return tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}).encode(TEXT)


def metadata(record, name):
    types = [3] + [1] * (len(record["tokens"]) - 1)
    keys = {"model": "gpt2", "pre": name, "tokens": record["tokens"], "merges": record["merges"], "token_type": types}
    keys["bos_token_id"] = 0
    return {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def write(path, keys):
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if isinstance(value, int) else kind)
    for key in ("context_length", "embedding_length", "block_count"):
        writer.add_uint32(f"llama.{key}", 1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    record, names_by_ids = vocabulary(), {}
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text")).write_bytes(TEXT.encode())
        for name in filter("kimi-k2".__ne__, PRE_TOKENIZERS):
            write(model := Path(scratch, "model.gguf"), metadata(record, name))
            command = ["llama-tokenize", "-m", model, "-f", text, "--ids", "--no-escape"]
            names_by_ids.setdefault(subprocess.run(command, capture_output=True, check=True).stdout, []).append(name)
    record["ids"] = {" ".join(names): json.loads(ids) for ids, names in names_by_ids.items()}
    record["ids"]["kimi-k2"] = tiktoken_ids(record, *PRE_TOKENIZERS["kimi-k2"].patterns)
    RECORD.write_text(json.dumps(record, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")
