"""Tokenizers, against ids recorded from llama.cpp and transformers."""

import base64
import codecs
import copy
import json
import shutil

import pytest
import sentencepiece
from llguidance import LLTokenizer
from tokenizers import Tokenizer, pre_tokenizers

from checkpoints_convert import CheckpointError, UnsupportedError, load_checkpoint, load_tokenizer
from checkpoints_convert.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from tests.checkpoints_convert import make_pre_tokenizer_ids as recorded


@pytest.mark.parametrize("name", ["gguf-llama-split", "gguf-llama3-q8_0", "gguf-qwen2-q4_k_m", "fp8-block"])
def test_recorded_ids(zoo, name):
    check_case(zoo, name)


def test_sentencepiece_puts_a_space_after_special_tokens(shared):
    check_case(shared / "zoo", "gguf-llama-q4_k_m")


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4-dense", "gpt_oss", "ministral3", "deepseek_v3"])
def test_recorded_ids_of_newer_families(shared, family):
    check_case(shared / "families" / "zoo", f"{family}-gguf")


def check_case(zoo, name):
    case = next(case for case in json.loads((zoo / "index.json").read_text()) if case["name"] == name)
    tokenizer = load_tokenizer(zoo / case["path"])
    assert tokenizer.encode(case["text"]) == case["text_ids"]
    assert tokenizer.decode(case["text_ids"], skip_special_tokens=True) == case["text"]
    assert tokenizer.apply_chat_template(case["chat"], add_generation_prompt=True, tokenize=False) == case["chat_text"]
    assert tokenizer.apply_chat_template(case["chat"], add_generation_prompt=True)["input_ids"] == case["chat_ids"]


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2"])
def test_llama_cpp_test_vectors(shared, name):
    path = shared / "public-vocabs" / f"{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    tokenizer = load_tokenizer(path)
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        assert ids == [int(token) for token in line.split()]
        assert tokenizer.decode(ids) == text


def test_every_pre_tokenizer_cuts_text_as_llama_cpp_does(llama_gguf, record):
    llama_gguf.tensors = {}
    expected = {name: ids for names, ids in record["ids"].items() for name in names.split()}
    assert expected.keys() == PRE_TOKENIZERS.keys() >= {"smaug-bpe", "deepseek-coder", "default"}
    for name, ids in expected.items():
        llama_gguf.config = recorded.metadata(record, name)
        assert load_tokenizer(llama_gguf.write(f"{name}.gguf")).encode(recorded.TEXT) == ids, name


@pytest.fixture(scope="module")
def record():
    return json.loads(recorded.RECORD.read_text(encoding="utf-8"))


def write_kimi(folder, record, module="tokenization_kimi", start=b"", ending=b"\n", shift=0):
    lines = recorded.ranked_lines(record)
    (folder / "tiktoken.model").write_bytes(start + ending.join([*lines, b""]))
    (folder / f"{module}.py").write_text("raise SystemExit")
    named = {0: "[BOS]", 1: "[EOS]", 7: "<think>", 257 if module.endswith("shot") else 255: "[PAD]"}
    added = {len(lines) + shift + i: {"content": text, "special": i != 7} for i, text in named.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    settings |= {"auto_map": {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]}, "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return list(added)


@pytest.mark.parametrize(
    "options",
    [{}, {"module": "tokenization_moonshot", "start": codecs.BOM_UTF8, "ending": b"\r\n"}],
    ids=["kimi", "bom"],
)
def test_a_tiktoken_model_is_read_without_its_code(tmp_path, record, options):
    added = write_kimi(tmp_path, record, **options)
    load_tokenizer(tmp_path).save_pretrained(tmp_path / "saved")
    assert "auto_map" not in (tmp_path / "saved" / "tokenizer_config.json").read_text()
    for tokenizer in map(load_tokenizer, (tmp_path, tmp_path / "saved")):
        ids = tokenizer.encode(f"{recorded.TEXT}[BOS][EOS]<think>[PAD]")
        assert ids == record["ids"]["kimi-k2"] + added and tokenizer.eos_token_id == added[1]
        assert tokenizer.decode(ids, skip_special_tokens=True) == f"{recorded.TEXT}<think>"


@pytest.mark.parametrize(
    ("options", "message"), [({"module": "other"}, "only Kimi's"), ({"shift": 1}, "do not follow")]
)
def test_a_tiktoken_model_that_is_not_known_or_not_whole(tmp_path, record, options, message):
    write_kimi(tmp_path, record, **options)
    with pytest.raises(CheckpointError, match=f"{message}.*tokenizer="):
        load_tokenizer(tmp_path)


def test_kimis_gguf_needs_no_merges(llama_gguf, record):
    llama_gguf.config = recorded.metadata(record, "kimi-k2")
    del llama_gguf.config["tokenizer.ggml.merges"]
    assert load_tokenizer(llama_gguf.write()).encode(recorded.TEXT) == record["ids"]["kimi-k2"]


@pytest.mark.parametrize("listed", [None, ["<unk>", "<s>", "</s>", "[THINK]"]])
def test_a_tekken_file_has_its_special_tokens_first_and_spare_tokens_last(tmp_path, record, listed):
    tokens = [line.split()[0].decode() for line in recorded.ranked_lines(record)]
    config = {"default_vocab_size": len(tokens) + 30, "default_num_special_tokens": 30}
    config["pattern"] = PRE_TOKENIZERS["kimi-k2"].patterns[0]
    tokens[0] = base64.b64encode(b"unused").decode()  # in place of <s>
    entries = [
        {"rank": rank, "token_bytes": text} for rank, text in enumerate([*tokens, base64.b64encode(b" sure").decode()])
    ]
    special = listed and [{"rank": rank, "token_str": text} for rank, text in enumerate(listed)]
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": entries, "special_tokens": special}))
    load_tokenizer(tmp_path).save_pretrained(tmp_path / "saved")
    for tokenizer in map(load_tokenizer, (tmp_path, tmp_path / "saved")):
        ids = tokenizer.encode(recorded.TEXT + ("[THINK]" if listed else "[INST]") + "<SPECIAL_29>")
        assert ids == [1, *(30 + rank for rank in record["ids"]["kimi-k2"]), 3, 29] and tokenizer.eos_token_id == 2
        assert tokenizer.decode(ids, skip_special_tokens=True) == recorded.TEXT


def test_gemma_4_has_merges_and_a_bos_and_no_leading_space(llama_gguf):
    keys = {"model": "gemma4", "merges": ["▁ a", "a b"], "bos_token_id": 1, "add_bos_token": False}
    llama_gguf.config |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = load_tokenizer(llama_gguf.write())
    assert tokenizer.encode("ab ab") == [1, 7, 6, 5] and tokenizer.decode([6, 5]) == " ab"


def test_text_is_composed_if_the_file_says_so(llama_gguf, record):
    llama_gguf.config = recorded.metadata(record, "qwen35") | {"tokenizer.ggml.normalizer.nfc": True}
    tokenizer = load_tokenizer(llama_gguf.write())
    assert tokenizer.decode(tokenizer.encode("Sa\u0303o")) == "S\u00e3o"


@pytest.mark.parametrize(
    ("spellings", "ends"),
    [
        (["<|end|>", "a1", "a2"], (2, 8)),
        (["<|end|>", "<|return|>", "<|call|>"], (2, 9, 10)),
        (["<turn|>", "<|turn>", "<|tool_response>"], (2, 8, 10)),
    ],
)
def test_the_tokens_that_end_a_reply_and_those_that_are_banned(llama_gguf, spellings, ends):
    llama_gguf.config["tokenizer.ggml.tokens"][8:] = spellings
    llama_gguf.config |= {"tokenizer.ggml.eot_token_id": 8, "tokenizer.ggml.suppress_tokens": [4]}
    generation = llama_gguf.load().generation
    assert (generation.eos_token_ids, generation.rules) == (ends, {"suppress_tokens": [4]})


def test_llama_3_is_known_without_its_pre_tokenizers_name(llama_gguf):
    tokens = ["<s>", "1", "2", "12", "212", *(f"t{i}" for i in range(5, 128009)), "<|eot_id|>"]
    llama_gguf.config = recorded.metadata({"tokens": tokens, "merges": ["1 2"]}, "default")
    assert load_tokenizer(llama_gguf.write()).encode("21212") == [0, 4, 3]


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_a_token_that_is_listed_again_decodes_under_each_id(llama_gguf, tmp_path, model):
    space = "▁" if model == "llama" else "Ġ"
    tokens = ["<unk>", "<s>", "</s>", space, "a", *[f"{space}a"] * 3, *["<x>"] * 2, *["<0x41>"] * 2]
    keys = {"model": model, "pre": "gpt-2", "tokens": tokens, "merges": [f"{space} a"], "add_space_prefix": False}
    keys |= {"scores": [0.0] * 12, "token_type": [2, 3, 3, 1, 1, 1, 1, 1, 3, 3, 6, 6]}
    llama_gguf.config |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    load_tokenizer(llama_gguf.write()).save_pretrained(tmp_path / "saved")
    for tokenizer in map(load_tokenizer, (llama_gguf.write(), tmp_path / "saved")):
        assert tokenizer.decode([4, 5, 6, 7, 8, 9]) == "a a a a<x><x>"
        assert tokenizer.decode([10, 11, 8, 9], skip_special_tokens=True) == ("A" if model == "llama" else "<0x41>") * 2
        assert tokenizer.encode("a a<x>", add_special_tokens=False) == [4, 7, 9]
        assert LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=2).decode_bytes([4, 7]) == b"a a"


def test_a_copy_of_a_gguf_tokenizer_is_its_own(llama_gguf):
    tokenizer = load_tokenizer(llama_gguf.write())
    copy.deepcopy(tokenizer).add_tokens(["<new>"])
    assert "<new>" not in tokenizer.get_vocab()


def test_token_types(llama_gguf):
    tokenizer = load_tokenizer(llama_gguf.write())
    assert tokenizer.encode("ab<think>a<|im_end|>") == [1, 3, 7, 9, 6, 8]
    assert tokenizer.decode([1, 6, 9, 8, 10], skip_special_tokens=True) == "a<think>"


@pytest.mark.parametrize("role", ["padding", "unknown", "bos", "eos"])
def test_an_ordinary_token_that_is_given_a_role_stays_text(llama_gguf, role):
    llama_gguf.config[f"tokenizer.ggml.{role}_token_id"] = 5
    tokenizer = load_tokenizer(llama_gguf.write())
    assert tokenizer.encode("abb") == [5 if role == "bos" else 1, 3, 7, 5]
    assert tokenizer.decode([6, 5], skip_special_tokens=True) == "ab"


def test_a_template_gets_an_ordinary_token_that_it_asks_for_by_role(llama_gguf):
    llama_gguf.config |= {"tokenizer.ggml.eos_token_id": 5, "tokenizer.chat_template": "a{{ eos_token }}"}
    assert load_tokenizer(llama_gguf.write()).apply_chat_template([{"role": "user"}], tokenize=False) == "ab"


def test_added_tokens_follow_the_file_and_survive_saving(llama_gguf, tmp_path):
    llama_gguf.config |= {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True}
    llama_gguf.config |= {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}
    load_tokenizer(llama_gguf.write()).save_pretrained(tmp_path / "saved")
    for source in (llama_gguf.write(), tmp_path / "saved"):
        tokenizer = load_tokenizer(source)
        assert tokenizer.encode("a") == [6, 2]
        assert tokenizer.chat_template == {"default": "a", "tool_use": "b"}


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"model": "gpt2", "pre": "new-splitter"}, UnsupportedError),
        ({"model": "gpt2"}, UnsupportedError),
        ({"model": "t5"}, UnsupportedError),
        ({"model": "gpt2", "pre": "qwen2", "merges": ["x y"]}, CheckpointError),
    ],
)
def test_an_unusable_vocabulary_suggests_another_tokenizer(llama_gguf, keys, error):
    llama_gguf.config |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert llama_gguf.load().config.vocab_size == 11
    with pytest.raises(error, match="tokenizer="):
        load_tokenizer(llama_gguf.write())


def test_a_folder_without_a_vocabulary(llama):
    with pytest.raises(CheckpointError, match=r"no tokenizer\.json.*tokenizer="):
        load_tokenizer(llama.write())
    (llama.folder / "tokenizer.json").write_text("{")
    with pytest.raises(CheckpointError, match="cannot load the tokenizer"):
        load_tokenizer(llama.folder)


def test_tokenizer_json_is_run_as_written(zoo, tmp_path):
    shutil.copy(zoo / "base-opt" / "tokenizer_config.json", tmp_path)
    reference = Tokenizer.from_file(str(zoo / "base-opt" / "tokenizer.json"))
    reference.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("h", "isolated"), reference.pre_tokenizer])
    reference.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode("in the end") == reference.encode("in the end").ids


def test_byte_order_marks_change_nothing(zoo, tmp_path):
    clean = shutil.copytree(zoo / "fp8-block", tmp_path / "clean")
    (clean / "additional_chat_templates").mkdir()
    (clean / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    (clean / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (clean / "special_tokens_map.json").write_text("{}")
    marked = shutil.copytree(clean, tmp_path / "marked")
    for path in (*marked.glob("*.json"), *marked.rglob("*.jinja")):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    found, wanted = load_tokenizer(marked), load_tokenizer(clean)
    assert found.chat_template == {"default": "{{ messages[0].content }}", "tool_use": "tools"}
    assert found.backend_tokenizer.to_str() == wanted.backend_tokenizer.to_str()
    assert found.special_tokens_map == wanted.special_tokens_map
    assert load_checkpoint(marked).config == load_checkpoint(clean).config


def test_a_processors_template_serves_where_the_tokenizer_has_none(zoo, tmp_path):
    shutil.copy(zoo / "base-opt" / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    assert load_tokenizer(tmp_path).chat_template == "the processor's"
    (tmp_path / "chat_template.jinja").write_text("its own")
    assert load_tokenizer(tmp_path).chat_template == "its own"


def test_a_template_that_was_converted_with_its_byte_order_mark(llama_gguf):
    llama_gguf.config["tokenizer.chat_template"] = "\ufeffa"
    assert load_tokenizer(llama_gguf.write()).chat_template == "a"


def test_a_folder_with_only_a_sentencepiece_model(llama, tmp_path):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    with (llama.write() / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(recorded.TEXT.split()), model_writer=file, vocab_size=400, **options
        )
    reference, text = sentencepiece.SentencePieceProcessor(file.name), "they say 89 naïve мир"
    load_tokenizer(llama.folder).save_pretrained(tmp_path / "saved")
    for tokenizer in map(load_tokenizer, (llama.folder, tmp_path / "saved")):
        assert tokenizer.encode(text, add_special_tokens=False) == reference.encode(text)
        assert tokenizer.decode(reference.encode(text)) == text


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    (tmp_path / "tokenizer.model").write_text("for the custom class")
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match="custom code"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()
