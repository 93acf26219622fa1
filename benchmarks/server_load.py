"""Load `qjax serve` with streaming clients, a tenth of which disconnect, on a cache so small that it must preempt.

    python benchmarks/server_load.py [SOURCE] [--clients 200] [--rounds 10] [--kv-cache-bytes N]

Every answer is first asked for alone. Then all clients ask at once, for one round and for `--rounds` more. It fails
unless each client that stayed got that answer, the server preempted, every page came back and memory stayed flat.
Linux only.
"""

import argparse
import random
import sys
import time
from typing import Any

from server_process import TINY, server
from serving import Stream, metrics, stream_together

# Two tokens whose log-probabilities are this close may swap places when sums change their order.
NEAR_TIE = 1e-3
MAX_GROWTH = 0.02
MAX_MODEL_LEN = 256


def make_bodies(count: int) -> list[dict[str, Any]]:
    """Prompts of 4 to 124 random tokens, every fourth of which starts with one shared page, and 32 to 128 new ones."""
    rng = random.Random(0)

    def tokens(length: int) -> list[int]:
        return rng.choices(range(3, 500), k=length)

    shared = tokens(64)
    prompts = [
        tokens(rng.randint(4, 124)) if index % 4 else shared + tokens(rng.randint(4, 60)) for index in range(count)
    ]
    common = {"temperature": 0, "ignore_eos": True, "logprobs": 2}
    return [{"prompt": prompt, "max_tokens": rng.randint(32, 128), **common} for prompt in prompts]


def compare(alone: Stream, loaded: Stream) -> tuple[str, float]:
    """A verdict, and the largest change of a log-probability before any parting."""
    gap = 0.0
    for expected, found in zip(alone.parts, loaded.parts, strict=True):
        (token,), (logprob,) = found["logprobs"]["tokens"], found["logprobs"]["token_logprobs"]
        (best,), (top,) = expected["logprobs"]["token_logprobs"], expected["logprobs"]["top_logprobs"]
        if [token] != expected["logprobs"]["tokens"]:
            return "near tie" if token in top and best - top[token] < NEAR_TIE else "different", gap
        if (found["text"], found["finish_reason"]) != (expected["text"], expected["finish_reason"]):
            return "different", gap
        gap = max(gap, abs(logprob - best))
    return "equal", gap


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
    parser.add_argument("--max-num-seqs", type=int, default=16)
    parser.add_argument("--kv-cache-bytes", type=int, default=24 * 2**16, help="24 pages of the default model")
    arguments = parser.parse_args()

    bodies, rng = make_bodies(arguments.clients), random.Random(1)
    verdicts, largest_gap, memory, problems = [], 0.0, [], []
    flags = ["--max-num-seqs", arguments.max_num_seqs, "--kv-cache-bytes", arguments.kv_cache_bytes]
    with server(arguments.source, "--max-model-len", MAX_MODEL_LEN, *flags) as (_, port):
        alone = [stream_together(port, [body])[0] for body in bodies]
        print("round  requests  seconds  CPU seconds  preemptions  free pages  memory (MB)")
        for index in range(1 + arguments.rounds):
            leavers = set(rng.sample(range(len(bodies)), len(bodies) // 10))
            leave_after = [rng.randrange(16) if client in leavers else None for client in range(len(bodies))]
            cpu_before, start = metrics(port)["process_cpu_seconds_total"], time.perf_counter()
            streams = stream_together(port, bodies, leave_after)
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
