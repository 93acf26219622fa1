"""llm-compressor's GPTQ with its defaults, on the same texts: `python benchmarks/quantization_peer.py MODEL FOLDER`.

It needs llmcompressor and gensim, and nothing of qjax.
"""

import sys

import quantization_texts
import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier

# It refuses groups of 128, which do not divide SmolLM2's widths.
WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}

source, folder = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
texts, _ = quantization_texts.token_ids(tokenizer)
oneshot(
    model=model,
    processor=tokenizer,
    dataset=torch.utils.data.DataLoader([{"input_ids": torch.tensor(ids)} for ids in texts]),
    recipe=GPTQModifier(config_groups={"linear": {"targets": ["Linear"], "weights": WEIGHTS}}, ignore=["lm_head"]),
    num_calibration_samples=len(texts),
    max_seq_length=quantization_texts.TOKENS,
)
model.save_pretrained(folder, save_compressed=True)
tokenizer.save_pretrained(folder)
