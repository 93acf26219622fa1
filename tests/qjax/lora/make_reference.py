"""Writes tests/data/peft-opt with the real `peft`. It needs PyTorch, which the tests that read it do not."""

from pathlib import Path

import numpy as np
import peft
import torch
import transformers

DATA = Path(__file__).resolve().parents[2] / "data"

torch.manual_seed(0)
config = peft.LoraConfig(
    r=2,
    lora_alpha=3,
    use_rslora=True,
    target_modules=["q_proj", "v_proj", "out_proj", "fc2"],
    rank_pattern={"v_proj": 1, r"1\.fc\d": 3},
    alpha_pattern={"layers.0.self_attn.out_proj": 0.5},
    init_lora_weights=False,
    task_type="CAUSAL_LM",
)
base = transformers.AutoModelForCausalLM.from_pretrained(DATA / "zoo" / "base-opt", dtype=torch.float32)
model, folder = peft.get_peft_model(base, config).eval(), DATA / "peft-opt"
model.peft_config["default"].base_model_name_or_path = None
model.save_pretrained(folder, save_embedding_layers=False)
(folder / "README.md").unlink()
config_file = folder / "adapter_config.json"
config_file.write_text(config_file.read_text().replace(str(DATA), "tests/data"))

token_ids = torch.randint(512, (1, 6))
with torch.no_grad():
    np.savez(folder / "expected.npz", token_ids=token_ids, logits=model(token_ids).logits)
