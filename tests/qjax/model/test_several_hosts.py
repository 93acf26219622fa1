import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import qjax

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "several_hosts.py"


@pytest.mark.slow
def test_two_processes_on_loopback_generate_what_one_device_does(zoo):
    source = zoo / "gguf-qwen2-q4_k_m" / "model.gguf"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, EXAMPLE, source, "--coordinator", address, "--num-processes", "2", "--process-id"]
    processes = [subprocess.Popen([*command, n], env=environment, stdout=subprocess.PIPE, text=True) for n in "01"]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]

    names = ("greedy", "sampled", "generate_tokens")
    first, second = ([line for line in output.splitlines() if line.startswith(names)] for output in outputs)
    want = qjax.load(source, dtype="float32").generate("A class definition", max_tokens=12, temperature=0)
    assert first == second  # the unseeded sample too
    assert (first[0], first[2]) == (f"greedy: {want.text!r}", f"generate_tokens: {want.token_ids}")
