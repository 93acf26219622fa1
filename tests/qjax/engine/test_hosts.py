"""Two processes on this machine, with a CPU device each, share one model."""

import json
import os
import socket
import subprocess
import sys

import pytest

import qjax
from qjax.engine.request import Request

# Each fits in a page, and outgrows it.
PROMPTS = [[2, *range(10, 70)], [2, *range(100, 160)]]
PROGRAM = """
import json, sys
import jax

address, index, source, prompts = sys.argv[1], int(sys.argv[2]), sys.argv[3], json.loads(sys.argv[4])
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)

from checkpoints_convert import load_checkpoint
from qjax.engine import memory, planning
from qjax.loading import from_checkpoint

memory.free_bytes = lambda devices: [2**40, 240_000][index]  # The second has room for three pages.
planning.weight_bytes = lambda *_: 0
llm = from_checkpoint(load_checkpoint(source), None, mesh=jax.make_mesh((2,), ("model",)))
outs = [llm.generate(prompts, max_tokens=8, temperature=each, ignore_eos=True) for each in (0, 5)]
stats = llm.engine.stats()
print(json.dumps([stats.total_pages, stats.preemptions, *([out.token_ids for out in each] for each in outs)]))
"""


@pytest.mark.slow
def test_processes_agree_on_the_capacity_and_on_unseeded_draws(zoo, assert_greedy):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")} | settings
    commands = [[sys.executable, "-c", PROGRAM, address, i, zoo / "base-opt", json.dumps(PROMPTS)] for i in "01"]
    processes = [
        subprocess.Popen(each, env=environment, cwd=zoo.parents[2], stdout=subprocess.PIPE) for each in commands
    ]
    try:
        first, second = (json.loads(process.communicate(timeout=300)[0].splitlines()[-1]) for process in processes)
    finally:
        for process in processes:
            process.kill()

    assert first == second
    total_pages, preemptions, greedy, unseeded = first
    assert total_pages == 3 and preemptions > 0 and unseeded != greedy
    model = qjax.load(zoo / "base-opt", dtype="float32").model
    for prompt, token_ids in zip(PROMPTS, greedy, strict=True):
        assert_greedy(model, Request(prompt_token_ids=prompt, token_ids=token_ids, max_tokens=8))
