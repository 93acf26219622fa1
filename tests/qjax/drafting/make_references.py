"""Remakes `data/`: tiny drafters as their trainers save them, and what those compute. It uses nothing of qjax.

    python -m tests.qjax.drafting.make_references LLAMA_CPP_SOURCE_FOLDER

It needs what `tests/families/make_references.py` does, and `speculators`.
"""

import os

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from speculators.convert.mtp.converter import MTPConverter
from speculators.models.dflash import DFlashDraftModel
from speculators.models.dspark import DSparkDraftModel
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.mtp.model_definitions import Qwen35MTPLayer
from transformers.modeling_layers import MtpModel

from tests.families import make_references as families
from tests.families import tiny_models as tiny
from tests.qjax.drafting.cases import CASES, DATA, POSITION, write_target

IDS = tiny.token_ids()[: POSITION + 1].tolist()
SIZES = {"vocab_size": tiny.VOCABULARY, "hidden_size": 64, "intermediate_size": 32, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": {"rope_theta": 500.0}}
WINDOW = {"use_sliding_window": True, "sliding_window": 90, "layer_types": ["sliding_attention", "full_attention"]}
SPECULATORS = {
    "eagle3": (Eagle3DraftModel, "llama", {"num_hidden_layers": 1}, {"draft_vocab_size": 96, "norm_before_fc": True}),
    "eagle3.1": (
        Eagle3DraftModel,
        "qwen3",
        {"num_hidden_layers": 2, "attention_bias": True},
        {"draft_vocab_size": 64, "fc_norm": True, "norm_output": True, "norm_before_residual": True},
    ),
    "dflash": (DFlashDraftModel, "qwen3", {"num_hidden_layers": 2, **WINDOW}, {"block_size": 10}),
    "dspark": (
        DSparkDraftModel,
        "qwen3",
        {"num_hidden_layers": 1},
        {"block_size": 4, "markov_rank": 16, "draft_vocab_size": 96},
    ),
}


def randomize(model, kept=()):
    """With values that bfloat16 holds, and large enough that every part matters."""
    for name, each in model.named_parameters():
        if not name.startswith(kept):
            noise = torch.randn(each.shape)
            values = 1.5 * noise / each.shape[1] ** 0.5 if each.ndim == 2 else 0.3 * noise + ("norm" in name)
            each.data = values.bfloat16().float()
    for name, each in model.named_buffers():
        if name.endswith("layer_scalar"):
            each.fill_(0.75)
    return model.eval()


def one_by_one(count, step):
    """`step(drafts so far)` gives the next one and its logits."""
    tokens, logits = [], []
    for _ in range(count):
        token, own = step(tokens)
        tokens, logits = [*tokens, int(token)], [*logits, own]
    return tokens, torch.stack(logits)


def from_speculators(name, count, folder, states):
    kind, model_type, layer_keys, keys = SPECULATORS[name]
    keys = {"draft_vocab_size": tiny.VOCABULARY, "norm_before_residual": False, "mask_token_id": 5} | keys
    rows = torch.randperm(tiny.VOCABULARY)[: keys["draft_vocab_size"]].sort().values
    model = kind.from_training_args(
        transformers.AutoConfig.for_model(model_type, **SIZES, **layer_keys),
        t2d=torch.isin(torch.arange(tiny.VOCABULARY), rows),
        d2t=rows - torch.arange(len(rows)),
        **keys | {"target_layer_ids": [2, 1, 0], "ttt_steps": count, "draft_attn_impl": "eager"},
        verifier_name_or_path=str(folder),
    )
    borrowed = ("embed_tokens", "lm_head") if kind is not Eagle3DraftModel else ()
    randomize(model, borrowed)
    features, given = torch.cat([states[index] for index in (2, 1, 0)], -1), []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: given.append(logits[0]))

    def padded(values, length):
        return torch.cat([values, values.new_zeros(1, length - values.shape[1], *values.shape[2:])], 1)

    length = POSITION + 2 * count + 2
    features, documents = padded(features, length), torch.zeros(1, length, dtype=torch.long)

    def eagle(drafts):
        model(features, padded(torch.tensor([IDS[1:] + drafts]), length), documents, ttt_steps=len(drafts) + 1)
        return rows[given[-1][POSITION - 1].argmax()], given[-1][POSITION - 1]

    def block(drafts):
        is_anchor = (torch.arange(length) == POSITION)[None]
        ids, last = padded(torch.tensor([IDS]), length), padded(states[-1], length)
        logits = model._backbone_forward(features, ids, is_anchor, last, documents, max_anchors=1)[1][0, -count:]
        logits = logits[len(drafts)]
        if kind is DSparkDraftModel:
            before = torch.tensor([(IDS + drafts)[-1:]])
            logits = logits + model.markov_head.block_bias(prev_token_ids=before, hidden_states=None)[0, 0]
        return rows[logits.argmax()], logits

    found = one_by_one(count, eagle if kind is Eagle3DraftModel else block)
    model.config.speculators_config.verifier.name_or_path = "tiny"
    return model, found


def from_assistant(name, count, target, output):
    own = {"hidden_size": 32, "intermediate_size": 32, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    text = CASES[name].target | own | {"vocab_size_per_layer_input": 0}
    config = transformers.Gemma4AssistantConfig(
        text_config=tiny.without(text, "architectures", "torch_dtype"),
        backbone_hidden_size=64,
        use_ordered_embeddings="clusters" in name,
        num_centroids=12,
        centroid_intermediate_top_k=2,
    )
    model = randomize(transformers.Gemma4AssistantForCausalLM(config))
    if model.masked_embedding is not None:
        model.masked_embedding.token_ordering.copy_(torch.randperm(tiny.VOCABULARY))
    model.generation_config.num_assistant_tokens = count
    generator = transformers.generation.candidate_generator.SinglePositionMultiTokenCandidateGenerator(
        model, target.get_input_embeddings(), transformers.GenerationConfig(max_length=200)
    )
    ids, logits = generator.get_candidates(torch.tensor([IDS]), {}, output, False, 0)
    scored = logits[0].topk(64).values if "clusters" in name else logits[0]
    return model, (ids[0, -count:].tolist(), scored)


def qwen_head(target):
    """transformers has no head for this family."""
    layer = Qwen35MTPLayer(target.config).eval()
    weights = MTPConverter().convert_to_state_dict(target.name_or_path)
    layer.load_state_dict({name.removeprefix("mtp_layers.0."): each for name, each in weights.items()})

    def run(hidden, ids, positions):
        mask = torch.full((ids.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        rotation = target.model.rotary_emb(hidden, positions.expand(3, -1, -1))
        return layer(hidden, target.model.embed_tokens(ids), mask, positions, rotation)

    return run


def deepseek_head(target):
    target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.1\..*"]  # in place of the published model's 61
    head = MtpModel.from_pretrained(target).eval()
    return lambda hidden, ids, positions: head.forward_layer(0, hidden, positions, None, input_ids=ids)


def from_own_head(run, count, target, states):
    hidden = [states[-1]]

    def step(drafts):
        ids = torch.tensor([IDS[1:] + drafts])
        hidden.append(run(torch.cat(hidden, 1), ids, torch.arange(ids.shape[1])[None])[:, -1:])
        logits = target.lm_head(hidden[-1])[0, 0]
        return logits.argmax(), logits

    return one_by_one(count, step)


@torch.no_grad()
def main(source):
    references = {}
    for name, case in CASES.items():
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            folder, model = write_target(Path(scratch), case), None
            target = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
            options = {"return_shared_kv_states": True} if "assistant" in name else {}
            output = target(torch.tensor([IDS[:-1]]), output_hidden_states=True, **options)
            if name in SPECULATORS:
                model, found = from_speculators(name, case.count, folder, output.hidden_states)
            elif case.head_prefix is None:
                model, found = from_assistant(name, case.count, target, output)
            else:
                run = (qwen_head if name == "qwen3_5" else deepseek_head)(target)
                found = from_own_head(run, case.count, target, output.hidden_states)
            if model is not None:
                model.bfloat16().save_pretrained(saved := folder / "drafter")
                (DATA / name).mkdir(parents=True, exist_ok=True)
                shutil.copy(saved / "model.safetensors", DATA / name)
                keys = json.loads((saved / "config.json").read_text())
                (DATA / name / "config.json").write_text(json.dumps(keys) + "\n")
            if name == "qwen3_5":
                (folder / "tokenizer.model").write_bytes(families.train_tokenizer())
                options = "--outtype", "bf16", "--outfile", DATA / "qwen3_5.gguf", "--model-name", "tiny"
                families.quietly(sys.executable, "-c", families.CONVERT, source, folder, *options)
        references |= {f"{name} tokens": np.array(found[0]), f"{name} logits": found[1].numpy()}
    np.savez_compressed(DATA / "references.npz", **references)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
