"""Running llama.cpp's programs from PATH."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import time

import pytest

import qjax

HOST = "127.0.0.1"
STARTUP_SECONDS = REQUEST_SECONDS = 300
# One sequence on the CPU, with keys and values left unrounded.
SERVER_OPTIONS = "--offline --device none --parallel 1 --ctx-size 256 --flash-attn off -ctk f32 -ctv f32 --threads 1"


def require_programs():
    for program in ("llama-quantize", "llama-server"):
        if shutil.which(program) is None:
            pytest.skip(f"needs llama.cpp's {program} on PATH")


def quantize(path, file_type):
    result = path.with_name(f"{file_type}.gguf")
    subprocess.run(["llama-quantize", "--allow-requantize", path, result, file_type], check=True)
    return result


def greedy_outputs(path, chats, *, max_tokens, num_logprobs):
    """llama.cpp renders and tokenizes the chats too."""
    sampling = {"n_predict": max_tokens, "n_probs": num_logprobs, "temperature": 0, "repeat_penalty": 1}
    outputs = []
    with serving(path) as port:
        for chat in chats:
            text = request(port, "/apply-template", {"messages": chat})["prompt"]
            prompt = request(port, "/tokenize", {"content": text})["tokens"]
            answer = request(port, "/completion", {"prompt": prompt, "cache_prompt": False, **sampling})
            steps = answer["completion_probabilities"]
            outputs.append(
                qjax.Completion(
                    text=answer["content"],
                    prompt_token_ids=prompt,
                    token_ids=[step["id"] for step in steps],
                    logprobs=[{top["id"]: top["logprob"] for top in step["top_logprobs"]} for step in steps],
                    finish_reason="length" if answer["stop_type"] == "limit" else "stop",
                )
            )
    return outputs


def request(port, route, body=None):
    # http.client ignores proxy settings, which must not catch a request to this machine.
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=REQUEST_SECONDS)) as connection:
        connection.request("POST" if body else "GET", route, body and json.dumps(body))
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            raise ConnectionError(f"llama-server answered {route} with {response.status}: {response.read()!r}")
        return json.load(response)


@contextlib.contextmanager
def serving(path):
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "--model", path, "--host", HOST, "--port", str(port), *SERVER_OPTIONS.split()]
    with subprocess.Popen(command) as server:
        try:
            wait_until_ready(server, port)
            yield port
        finally:
            server.kill()


def wait_until_ready(server, port):
    deadline = time.monotonic() + STARTUP_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError):
            request(port, "/health")
            return
        time.sleep(0.2)
    pytest.fail("llama-server did not start; its log is in the captured output")
