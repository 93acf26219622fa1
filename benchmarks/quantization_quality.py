"""KL divergence from the float model against size, for qjax's recipes, llama.cpp's types and llm-compressor's GPTQ.

    python benchmarks/quantization_quality.py --chart docs/quantization.svg   # every row, and then the chart
    python benchmarks/quantization_quality.py --model HuggingFaceTB/SmolLM2-360M-Instruct 'w4a16-g64*' llm-compressor

A row that is already in the work folder's results is not run again. qjax runs every model, so only the weights differ.
It needs gensim, for the texts. llama.cpp's rows need its programs on PATH, and a SmolLM2. The row "llm-compressor"
needs that package in the interpreter `--peer-python`.
"""

import argparse
import fnmatch
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import quantization_texts

import qjax
from checkpoints_convert import load_tokenizer

HERE = Path(__file__).resolve().parent
MIXED = {
    "w4a16-g32-asym, table w8a16": {"*": "w4a16-g32-asym", "embed_tokens": "w8a16"},
    "w5a16-g64, table w8a16": {"*": "w5a16-g64", "embed_tokens": "w8a16"},
    "w6a16-g64, table w8a16": {"*": "w6a16-g64", "embed_tokens": "w8a16"},
}
PLAIN = ("w4a16-minmax", "w4a16", "w4a16-g64", "w6a16-g64", "w8a16", "w8a8", "fp8", "fp8_block", "ptpc_fp8", *MIXED)
CALIBRATED = ("w4a16-g64", "w5a16-g64, table w8a16")
GGUF = ("Q4_0", "Q4_K_M", "Q5_K_M", "Q8_0", "Q4_0, imatrix", "Q4_K_M, imatrix")
ROWS = (
    "float",
    *PLAIN,
    *(f"{name}, calibrated" for name in CALIBRATED),
    "fp8 cache",
    "fp8 cache, calibrated",
    *GGUF,
    "llm-compressor",
)


class Bench:
    def __init__(self, model: str, folder: Path, peer_python: str) -> None:
        self.model, self.folder, self.peer_python = model, folder, peer_python
        self.tokenizer = load_tokenizer(model)
        self.calibration, self.held_out = quantization_texts.token_ids(self.tokenizer)

    def measure(self, row: str) -> dict[str, float]:
        reference, (source, options), start = self._reference(), self._recipe(row), time.process_time()
        with qjax.load(source, dtype="float32", max_num_seqs=1, max_model_len=1024, **options) as llm:
            seconds = time.process_time() - start
            each = [
                _figures(reference[at], llm.model(np.array([ids])), np.array(ids))
                for at, ids in enumerate(self.held_out)
            ]
            kl, agreement, logprob = np.mean(each, axis=0).tolist()
            figures = {"MB": llm.summary().weight_bytes / 1e6, "KL": kl, "top-1 %": 100 * agreement}
            return figures | {"perplexity": float(np.exp(-logprob)), "CPU seconds to load": seconds}

    def _reference(self) -> np.ndarray:
        if not (file := self.folder / "float-logits.npy").exists():
            with qjax.load(self.model, dtype="float32", max_num_seqs=1, max_model_len=1024) as llm:
                np.save(file, [llm.model(np.array([ids])) for ids in self.held_out])
        return np.load(file, mmap_mode="r")

    def _recipe(self, row: str) -> tuple[str | Path, dict[str, Any]]:
        if row in GGUF:
            return self._gguf(row), {}
        if row == "llm-compressor":
            if not (folder := self.folder / row).exists():
                subprocess.run([self.peer_python, HERE / "quantization_peer.py", self.model, folder], check=True)
            return folder, {}
        name = row.removesuffix(", calibrated")
        options: dict[str, Any] = {} if name == row else {"calibration": self.calibration}
        if name == "fp8 cache":
            return self.model, options | {"kv_cache_dtype": "fp8"}
        return self.model, options | {"quantization": None if name == "float" else MIXED.get(name, name)}

    def _gguf(self, row: str) -> Path:
        floats, matrix, result = self.folder / "F16.gguf", self.folder / "imatrix.gguf", self.folder / f"{row}.gguf"
        if not floats.exists():
            sys.path.append(str(HERE.parent))
            from tests.parity.matrix.gguf_writer import write_llama_gguf

            write_llama_gguf(self.model, floats, pre_tokenizer="smollm")
        kind, _, weighted = row.partition(", ")
        if weighted and not matrix.exists():
            # It cuts the file into runs of one length, which are then our texts.
            (text := self.folder / "calibration.txt").write_text(
                "".join(self.tokenizer.batch_decode(self.calibration)), "utf-8"
            )
            settings = ["--ctx-size", str(quantization_texts.TOKENS), "--no-ppl", "--threads", "1"]
            subprocess.run(["llama-imatrix", "-m", floats, "-f", text, "-o", matrix, *settings], check=True)
        subprocess.run(
            ["llama-quantize", *(["--imatrix", matrix] if weighted else []), floats, result, kind], check=True
        )
        return result


@jax.jit
def _figures(reference: jax.Array, logits: jax.Array, ids: jax.Array) -> tuple[jax.Array, ...]:
    a, b = jax.nn.log_softmax(reference[0, :-1]), jax.nn.log_softmax(logits[0, :-1])
    own = jax.numpy.take_along_axis(b, ids[1:, None], axis=1)
    return (jax.numpy.exp(a) * (a - b)).sum(1).mean(), (a.argmax(1) == b.argmax(1)).mean(), own.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"of the rows: {'; '.join(ROWS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, default=Path("build/quantization"), help="a folder for some 3 GB")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--chart", type=Path, help="an SVG to draw, which needs matplotlib")
    arguments = parser.parse_args()
    if unknown := [each for each in arguments.patterns if not fnmatch.filter(ROWS, each)]:
        parser.error(f"no row matches {unknown[0]!r}")
    (folder := arguments.work / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
    bench, file = Bench(arguments.model, folder, arguments.peer_python), folder / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    for row in (row for pattern in arguments.patterns for row in fnmatch.filter(ROWS, pattern)):
        if row not in results:
            results[row] = bench.measure(row)
            file.write_text(json.dumps(results, indent=1))
        print(f"{row:48}", *(f"{name} {value:.4g}" for name, value in results[row].items()), sep="  ", flush=True)
    if arguments.chart:
        import quantization_chart

        quantization_chart.draw(results, GGUF, folder.name, arguments.chart)


if __name__ == "__main__":
    main()
