"""A tokenizer's files, for transformers 4 and 5 and for llama.cpp's converter."""

import importlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def write_tokenizer(tokenizer: "PreTrainedTokenizerBase", folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    if not (folder / "tokenizer.json").exists():
        return
    config_file = folder / "tokenizer_config.json"
    config, rules = (json.loads(path.read_bytes()) for path in (config_file, folder / "tokenizer.json"))
    # Both releases know this class, which runs tokenizer.json as it is written.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if rules["model"]["type"] == "BPE" and rules["model"].get("byte_fallback"):
        config["add_prefix_space"] = tokenizer.tokenize("a")[0].startswith("\u2581")
        if model := _sentencepiece(rules, tokenizer.unk_token, config["add_prefix_space"]):
            (folder / "tokenizer.model").write_bytes(model)
    config_file.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _sentencepiece(rules: dict[str, Any], unknown: str | None, adds_space: bool) -> bytes | None:
    """The converter takes Gemma's and Phi's vocabularies only in this form. None if it cannot hold this one."""
    proto = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    added = {token["content"]: token for token in rules["added_tokens"]}
    ids = rules["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    single_bytes = {f"<0x{byte:02X}>" for byte in range(256)}
    unknown = unknown or rules["model"].get("unk_token")
    if sorted(ids.values()) != list(range(len(ids))) or not {unknown, *single_bytes} <= ids.keys():
        return None
    # It joins the pair whose result scores highest, so a piece's score is the rank of its first merge.
    merged = dict.fromkeys("".join(pair) for pair in rules["model"]["merges"])
    ranks = {text: rank for rank, text in enumerate(merged)}
    model, kinds = proto.ModelProto(), proto.ModelProto.SentencePiece
    for text in sorted(ids, key=ids.__getitem__):
        kind = kinds.BYTE if text in single_bytes else kinds.NORMAL
        if text in added:
            kind = kinds.CONTROL if added[text]["special"] else kinds.USER_DEFINED
        model.pieces.add(
            piece=text, score=-ranks.get(text, len(ranks)), type=kinds.UNKNOWN if text == unknown else kind
        )
    model.trainer_spec.MergeFrom(proto.TrainerSpec(model_type="BPE", byte_fallback=True, vocab_size=len(ids)))
    model.normalizer_spec.MergeFrom(
        proto.NormalizerSpec(name="identity", add_dummy_prefix=adds_space, remove_extra_whitespaces=False)
    )
    return model.SerializeToString()
