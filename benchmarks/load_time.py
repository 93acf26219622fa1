"""Time `qjax.load` on files with Llama 3 8B's shapes and random contents, and measure the host memory that it takes.

    python benchmarks/load_time.py [FORMAT ...] [--layers 32] [--scratch DIR]

Each file is loaded from the page cache by a fresh process, and then deleted. The largest takes 9 GB. The vocabulary
is a few tokens, so building a real tokenizer is not part of the time. Linux only.
"""

import argparse
import concurrent.futures
import multiprocessing
import re
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import jax
from random_files import FORMATS, GGUF_MIXES, LLAMA_3_8B, write_gguf, write_safetensors

import qjax
from checkpoints_convert import read_config


class Measurement(NamedTuple):
    seconds: float
    bytes_before: int
    peak_bytes: int
    weight_bytes: int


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
    config = read_config(settings)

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
