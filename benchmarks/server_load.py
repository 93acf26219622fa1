"""Load `qjax serve` with streaming clients, a tenth of which disconnect, on a cache so small that it must preempt.

    python benchmarks/server_load.py [SOURCE] [--clients 200] [--rounds 10] [--kv-cache-bytes N]

Clients use the chat, Responses and Messages APIs, with the model itself or one of two random adapters. Every answer is
first asked for alone, as a chat that reuses no prefix. Then all clients ask at once, for one round and for `--rounds`
more. It fails unless each client that stayed got that answer, the server preempted, every page came back and memory
stayed flat. Linux only.
"""

import argparse
import contextlib
import itertools
import keyword
import os
import random
import string
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from server_process import TINY, server
from serving import CHAT, MESSAGES, RESPONSES, Stream, metrics, stream_together

from checkpoints_convert import LowRank, load_checkpoint, spec, write_adapter

# Two tokens whose log-probabilities are this close may swap places when sums change their order.
NEAR_TIE = 1e-3
MAX_GROWTH = 0.02
MAX_MODEL_LEN = 256
ROUTES = (CHAT, RESPONSES, MESSAGES)
RANKS = {"narrow": 4, "wide": 8}
MODELS = ("base", *RANKS)


@contextlib.contextmanager
def adapters_and_template(source: str) -> Iterator[list[object]]:
    """The flags that name them."""
    config, rng = load_checkpoint(source).config, np.random.default_rng(0)
    shapes = {each.path: each.shape for each in spec.tensors(config) if each.kind == "linear"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "template").write_text("{{ messages[0].content }}")
        flags: list[object] = ["--served-model-name", MODELS[0], "--chat-template", Path(folder, "template")]
        for name, rank in RANKS.items():
            changes = {
                path: LowRank(rng.normal(0, columns**-0.5, (rank, columns)), rng.normal(0, 0.2, (rows, rank)), 1.0)
                for path, (rows, columns) in shapes.items()
            }
            write_adapter(Path(folder, name), changes, config)
            flags += ["--lora-modules", f"{name}={Path(folder, name)}"]
        yield flags


def make_chats(count: int, max_tokens: int) -> list[dict[str, Any]]:
    """Prompts of up to 100 random digits, and three words so that answers vary. Every fourth shares its first page."""
    rng = random.Random(0)

    def digits(length: int) -> str:
        return "".join(rng.choices(string.digits, k=length))

    shared = digits(64)
    starts = [
        digits(rng.randint(0, 100)) if index % 4 else shared + digits(rng.randint(0, 36)) for index in range(count)
    ]
    texts = [" ".join([start, *rng.choices(keyword.kwlist, k=3)]) for start in starts]
    common = {"temperature": 0, "ignore_eos": True, "logprobs": True, "top_logprobs": 2}
    return [
        common
        | {
            "model": model,
            "messages": [{"role": "user", "content": text}],
            "max_tokens": rng.randint(max_tokens // 2, max_tokens),
        }
        for model, text in zip(itertools.cycle(MODELS), texts)
    ]


def translated(chat: dict[str, Any], route: str) -> dict[str, Any]:
    names = {"messages": "input", "max_tokens": "max_output_tokens"} if route == RESPONSES else {}
    return {names.get(key, key): value for key, value in chat.items() if route == CHAT or "logprobs" not in key}


def text_of(part: dict[str, Any]) -> str:
    match part.get("delta"):
        case str(text) | {"content": str(text)} | {"text": str(text)}:
            return text
    return ""


def answer_of(stream: Stream) -> str:
    return "".join(map(text_of, stream.parts))


def compare(alone: Stream, loaded: Stream) -> tuple[str, float]:
    """A verdict, and the largest change of a log-probability in an equal answer that reports them."""
    steps, found = (
        [part["logprobs"]["content"][0] for part in each.parts if "type" not in part] for each in (alone, loaded)
    )
    texts = [answer_of(alone), answer_of(loaded)]
    if texts[0] == texts[1] and [step["token"] for step in found] in ([], [step["token"] for step in steps]):
        return "equal", max((abs(a["logprob"] - b["logprob"]) for a, b in zip(steps, found, strict=False)), default=0)
    parting, start = len(os.path.commonprefix(texts)), 0  # noqa: RUF071
    for part, step in zip(alone.parts, steps, strict=True):
        best, second = (each["logprob"] for each in step["top_logprobs"])
        if start <= parting <= (start := start + len(text_of(part))) and best - second < NEAR_TIE:
            return "near tie", 0
    return "different", 0


def settled_metrics(port: int) -> dict[str, float]:
    """The metrics once nothing runs or waits. A disconnect takes a step to be noticed."""
    deadline = time.monotonic() + 60
    while (found := metrics(port))["qjax_sequences_running"] + found["qjax_sequences_waiting"]:
        if time.monotonic() > deadline:
            sys.exit("The server still runs requests that nobody reads.")
        time.sleep(0.1)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", default=TINY)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--max-tokens", type=int, default=128, help="each answer has from half of this to all")
    parser.add_argument("--max-num-seqs", type=int, default=16)
    parser.add_argument("--kv-cache-bytes", type=int, default=24 * 2**16, help="24 pages of the default model")
    arguments = parser.parse_args()

    chats, rng = make_chats(arguments.clients, arguments.max_tokens), random.Random(1)
    verdicts, largest_gap, memory, problems = [], 0.0, [], []
    flags = ["--max-num-seqs", arguments.max_num_seqs, "--kv-cache-bytes", arguments.kv_cache_bytes]
    with (
        adapters_and_template(arguments.source) as more,
        server(arguments.source, "--max-model-len", MAX_MODEL_LEN, *flags, *more) as (_, port),
    ):
        print("Asking for each answer alone.", flush=True)
        alone = [stream_together(port, [chat | {"cache_salt": str(i)}], [CHAT])[0] for i, chat in enumerate(chats)]
        print(f"{len(set(map(answer_of, alone)))} of the {len(alone)} answers are distinct.")
        for chat in chats[:3]:
            answers = {answer_of(*stream_together(port, [chat | {"model": model}], [CHAT])) for model in MODELS}
            problems += ["two models give one answer, so a mix-up would not show"] * (len(answers) < len(MODELS))
        print("round  requests  seconds  CPU seconds  preemptions  free pages  memory (MB)")
        for index in range(1 + arguments.rounds):
            routes = rng.choices(ROUTES, k=len(chats))
            bodies = list(map(translated, chats, routes))
            leavers = set(rng.sample(range(len(bodies)), len(bodies) // 10))
            leave_after = [rng.randrange(16) if client in leavers else None for client in range(len(bodies))]
            cpu_before, start = metrics(port)["process_cpu_seconds_total"], time.perf_counter()
            streams = stream_together(port, bodies, routes, leave_after)
            seconds, found = time.perf_counter() - start, settled_metrics(port)
            for client in set(range(len(bodies))) - leavers:
                verdict, gap = compare(alone[client], streams[client])
                verdicts.append(verdict)
                largest_gap = max(largest_gap, gap)
            memory.append(found["process_resident_memory_bytes"])
            pages = f"{found['qjax_kv_pages_free']:.0f} of {found['qjax_kv_pages']:.0f}"
            if found["qjax_kv_pages_free"] != found["qjax_kv_pages"]:
                problems.append(f"only {pages} pages were free after round {index}")
            counts = f"{index:5}{(index + 1) * len(bodies):10}{seconds:9.1f}"
            counts += f"{found['process_cpu_seconds_total'] - cpu_before:13.1f}{found['qjax_preemptions_total']:13.0f}"
            print(f"{counts}{pages:>12}{memory[-1] / 1e6:13.1f}", flush=True)

    growth = max(memory) / memory[0] - 1
    print(", ".join(f"{verdicts.count(each)} {each}" for each in ("equal", "near tie", "different")))
    print(f"log-probabilities moved by at most {largest_gap:.1e}")
    print(f"{found.get('qjax_requests_total 499', 0):.0f} disconnects, memory grew by at most {growth:.2%}")
    problems += ["some answers differ"] * ("different" in verdicts)
    problems += ["nothing was preempted: lower --kv-cache-bytes"] * (not found["qjax_preemptions_total"])
    problems += [f"memory grew by more than {MAX_GROWTH:.0%}"] * (growth > MAX_GROWTH)
    sys.exit(f"Failed: {'; '.join(problems)}." if problems else 0)


if __name__ == "__main__":
    main()
