"""Download a small chat model, quantize it to 6 bits as it loads, and stream an answer."""

import time

import jax

import qjax
from qjax.bench.device import peak_memory
from qjax.summary import format_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Explain what photosynthesis is."
MAX_TOKENS = 96

print(f"Loading {MODEL}", flush=True)
with qjax.load(MODEL, quantization="w6a16-g64", max_num_seqs=1) as llm:
    print(f"{llm.summary()}\n\n> {QUESTION}\n", flush=True)
    arrivals = []
    for piece in llm.stream([{"role": "user", "content": QUESTION}], max_tokens=MAX_TOKENS, temperature=0):
        print(piece.text, end="", flush=True)
        arrivals += [time.perf_counter()] * len(piece.token_ids)
    weight_bytes = llm.summary().weight_bytes

device = jax.devices()[0]
steady = arrivals[2:]  # the first steps include compiling
if len(steady) > 1:
    print(f"\n\n{(len(steady) - 1) / (steady[-1] - steady[0]):.1f} tokens/s on {device.device_kind}", end="")
print(f"\nweights {format_bytes(weight_bytes)}, peak memory {format_bytes(peak_memory(device))}")
