"""Time `qjax.load` on files with Llama 3 8B's shapes and random contents, and measure the host memory that it takes.

    python benchmarks/load_time.py [FORMAT ...] [--layers 32] [--scratch DIR]

Each file is loaded from the page cache by a fresh process, and then deleted. The largest takes 9 GB. The vocabulary
is a few tokens, so building a real tokenizer is not part of the time. Linux only.
"""

import argparse
import concurrent.futures
import json
import math
import multiprocessing
import re
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Any, NamedTuple

import gguf
import jax
import numpy as np
import tokenizers

import qjax
from checkpoints_convert.gguf.reader import PATHS, gguf_stem
from checkpoints_convert.hf.config import read_architecture
from checkpoints_convert.hf.safetensors_files import NUMPY_NAMES
from checkpoints_convert.model_config import ModelConfig
from checkpoints_convert.modules import expected_modules
from checkpoints_convert.settings import Settings
from checkpoints_convert.synthetic import gguf_type

LLAMA_3_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
TOKENS = ["<unk>", "<s>", "</s>", "a"]
GGUF_MIXES = {"Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K", "Q6_K": "Q6_K", "IQ4_XS": "IQ4_XS", "Q8_0": "Q8_0"}
# The storage format, and the arguments for weights and inputs, in compressed-tensors.
SAFETENSORS_SCHEMES: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "W4A16": ("pack-quantized", {"num_bits": 4, "group_size": 128}, None),
    "W8A8": ("int-quantized", {"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
    "fp8": (
        "float-quantized",
        {"type": "float", "strategy": "channel"},
        {"type": "float", "strategy": "token", "dynamic": True},
    ),
}
FORMATS = [*GGUF_MIXES, *SAFETENSORS_SCHEMES]
RNG = np.random.default_rng(0)


class Measurement(NamedTuple):
    seconds: float
    bytes_before: int
    peak_bytes: int
    weight_bytes: int


def write_tiled(file: IO[bytes], tile: np.ndarray, nbytes: int) -> None:
    data = memoryview(tile.tobytes())
    for start in range(0, nbytes, len(data)):
        file.write(data[: nbytes - start])


def random_values(dtype: str) -> np.ndarray:
    if dtype.startswith("int"):
        return RNG.integers(0, 256, 2**20, np.uint8)
    return RNG.normal(0, 100 if dtype.startswith("float8") else 0.02, 2**20).clip(-448, 448).astype(dtype)


def random_blocks(kind: gguf.GGMLQuantizationType) -> np.ndarray:
    blocks = RNG.integers(0, 256, (2**13, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(invalid="ignore"):
        return blocks[np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)]


def write_gguf(folder: Path, config: ModelConfig, main_type: str) -> Path:
    path = folder / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_token_types([gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, gguf.TokenType.NORMAL])
    tensors = []
    for module in expected_modules(config, PATHS):
        kind = gguf.GGMLQuantizationType["F32" if module.kind == "norm" else gguf_type(main_type, module, config)]
        shape = gguf.quant_shape_to_byte_shape(module.shape, kind)
        writer.add_tensor_info(f"{gguf_stem(module)}.weight", shape, np.dtype(np.uint8), math.prod(shape), kind)
        tensors.append((kind, math.prod(shape)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    tiles = {kind: random_blocks(kind) for kind in dict(tensors)}
    with path.open("ab") as file:
        for kind, nbytes in tensors:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            write_tiled(file, tiles[kind], nbytes)
    return path


def write_safetensors(folder: Path, settings: dict[str, Any], config: ModelConfig, name: str) -> Path:
    storage, weights, inputs = SAFETENSORS_SCHEMES[name]
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    quantization = {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"group_0": group}}
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": quantization}))
    vocabulary = tokenizers.models.WordLevel({token: i for i, token in enumerate(TOKENS)}, unk_token=TOKENS[0])
    tokenizers.Tokenizer(vocabulary).save(str(folder / "tokenizer.json"))

    tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
    for module in expected_modules(config, PATHS):
        weight = f"{module.path(PATHS)}.weight"
        if module.kind != "linear" or module.layer is None:
            tensors[weight] = "BF16", module.shape
            continue
        rows, columns = module.shape
        tensors[f"{weight}_scale"] = "BF16", (rows, columns // weights.get("group_size", columns))
        if storage == "pack-quantized":
            tensors[f"{weight}_packed"] = "I32", (rows, columns // 8)
        else:
            tensors[weight] = "I8" if storage == "int-quantized" else "F8_E4M3", module.shape
    header, end = {}, 0
    for key, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * np.dtype(NUMPY_NAMES[dtype]).itemsize
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    tiles = {dtype: random_values(NUMPY_NAMES[dtype]) for dtype in dict(tensors.values())}
    path = folder / "model.safetensors"
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in header.values():
            write_tiled(file, tiles[entry["dtype"]], entry["data_offsets"][1] - entry["data_offsets"][0])
    return path


def anonymous_bytes() -> int:
    """Resident memory that no file backs, so not the mapped checkpoint."""
    status = re.search(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())
    # gVisor reports it only for each mapping.
    sizes = [status[1]] if status else re.findall(r"Anonymous:\s*(\d+) kB", Path("/proc/self/smaps").read_text())
    return 1024 * sum(map(int, sizes))


def measure(folder: Path) -> Measurement:
    jax.block_until_ready(jax.numpy.zeros(1) + 1)  # starts the device and the compiler
    samples, done = [anonymous_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            samples.append(anonymous_bytes())

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    with qjax.load(folder, max_model_len=1024, max_num_seqs=1, progress=False) as llm:
        jax.block_until_ready(llm.model)
        seconds = time.perf_counter() - start
        done.set()
        return Measurement(seconds, samples[0], max(samples), llm.summary().weight_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"any of {', '.join(FORMATS)}; all by default")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--scratch", type=Path, help="where to write; by default the system's temporary folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.formats) - set(FORMATS):
        parser.error(f"unknown format {', '.join(unknown)}; choose from {', '.join(FORMATS)}")
    settings = LLAMA_3_8B | {"num_hidden_layers": arguments.layers}
    config = read_architecture(Settings(settings, "config.json")).config

    print("| Format | File, GB | Load, s | Peak anonymous, GB | Of that before loading, GB | Resident / file |")
    print("|---|---|---|---|---|---|")
    for name in arguments.formats or FORMATS:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            folder = Path(scratch)
            if name in GGUF_MIXES:
                size = write_gguf(folder, config, GGUF_MIXES[name]).stat().st_size
            else:
                size = write_safetensors(folder, settings, config, name).stat().st_size
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, before, peak, weights = process.submit(measure, folder).result()
        print(
            f"| {name} | {size / 1e9:.2f} | {seconds:.1f} | {peak / 1e9:.2f} | {before / 1e9:.2f} "
            f"| {weights / size:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
