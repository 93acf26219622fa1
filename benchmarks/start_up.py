"""Seconds from a process's start to its first token, with the compile cache cold and then warm.

    python benchmarks/start_up.py HuggingFaceTB/SmolLM2-135M-Instruct --quantization w4a16
    python benchmarks/start_up.py llama-3-8b --format w4a16   # random weights, so no file is read

The compile cache is a temporary folder, and a Hub model is downloaded before the clock starts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

STAGES = ("imported", "loaded", "first token", "second token")


def start_up(arguments: argparse.Namespace) -> list[float]:
    """The time at which each stage is reached."""
    import jax

    from qjax.loading import from_checkpoint, load

    times = [time.time()]
    if arguments.format:
        from checkpoints_convert.synthetic import random_checkpoint
        from qjax.bench import SHAPES

        llm = from_checkpoint(random_checkpoint(SHAPES[arguments.source], arguments.format), None, progress=False)
    else:
        llm = load(arguments.source, quantization=arguments.quantization, progress=False)
    jax.block_until_ready(llm.model)
    times.append(time.time())
    return times + [time.time() for _ in llm.stream(list(range(10, 42)), max_tokens=2, ignore_eos=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a checkpoint, or with --format a shape of `qjax bench`")
    parser.add_argument("--format", help="as in `qjax bench`")
    parser.add_argument("--quantization", help="as in qjax.load")
    parser.add_argument("--warm-runs", type=int, default=2)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(start_up(arguments)))
        return

    from huggingface_hub.constants import HF_HOME

    from checkpoints_convert import load_checkpoint, load_tokenizer

    if not arguments.format:
        load_checkpoint(arguments.source), load_tokenizer(arguments.source)
    print(f"{'cache':<6}" + "".join(f"{stage:>14}" for stage in STAGES))
    with tempfile.TemporaryDirectory() as folder:
        # The Hub's cache would otherwise move too.
        environment = os.environ | {"XDG_CACHE_HOME": folder, "HF_HOME": HF_HOME}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        for name in ["cold", *["warm"] * arguments.warm_runs]:
            start = time.time()
            printed = subprocess.check_output([sys.executable, *sys.argv, "--child"], env=environment, text=True)
            reached = json.loads(printed.splitlines()[-1])
            print(f"{name:<6}" + "".join(f"{each - start:>12.1f} s" for each in reached), flush=True)


if __name__ == "__main__":
    main()
