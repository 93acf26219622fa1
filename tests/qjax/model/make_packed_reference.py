"""Writes what transformers makes of `position_ids` that jump. It needs torch, transformers, accelerate and gguf."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

HERE = Path(__file__).resolve().parent
TOKENS = [5, 17, 200, 31, 9, 77]
POSITIONS = [[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 4, 5], [0, 0, 0, 1, 2, 0], [7, 8, 2, 3, 4, 5], [0, 1, 5, 6, 8, 9]]

folder = HERE.parents[1] / "data" / "zoo" / "gguf-qwen2-q4_k_m"
model = AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf", dtype=torch.float32)
ids = torch.tensor([TOKENS] * len(POSITIONS))
# With a cache, which it makes by default, transformers does not look for texts.
logits = model(ids, position_ids=torch.tensor(POSITIONS), use_cache=False).logits
first_logits = logits[..., 0].double().round(decimals=5).tolist()
reference = {"token_ids": ids.tolist(), "positions": POSITIONS, "first_logits": first_logits}
(HERE / "packed_reference.json").write_text(json.dumps(reference) + "\n")
