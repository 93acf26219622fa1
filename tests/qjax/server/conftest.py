"""Real servers on loopback: `qjax serve` processes, and threads for the tests that need many settings."""

import contextlib
import dataclasses
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import types
from http.client import HTTPConnection
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import qjax
from qjax.server import running
from qjax.server.app import create_app
from qjax.server.clients import Clients
from qjax.server.limits import Limits

KEY = "open-sesame"
# Only a hang reaches this.
PATIENCE = 600
TEMPLATE = """\
{% for tool in tools or [] %}<tool_call> {{ tool.function.name }}
{% endfor %}
{% for m in messages %}<|{{ m.role }}|>
{{ m.content }}{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}
{% endfor %}<|assistant|>
{{ opening }}"""
# Like Qwen's, it shows all of a chat, and takes a system message only at the start.
AGENT_TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}
{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('A late system message: ' ~ m.content) }}{% endif %}
[{{ m.role }}{{ m.tool_call_id }}]
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]
{% if enable_thinking is false %}<think></think>{% endif %}{{ opening }}{% endif %}"""


@dataclasses.dataclass
class Server:
    process: subprocess.Popen | None = None
    log: Path | None = None
    port: int = 0
    instance: object = None
    key = KEY
    template = TEMPLATE
    agent_template = AGENT_TEMPLATE

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def anthropic(self, key=KEY):
        import anthropic

        http_client = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, http_client=http_client)

    def events(self, path, body, **how):
        status, text = self.fetch(path, body | {"stream": True}, **how)
        assert status == 200, text
        events = [(name, json.loads(data)) for name, data in re.findall("event: (.*)\ndata: (.*)\n\n", text)]
        assert [name for name, _ in events] == [event["type"] for _, event in events]
        return [event for _, event in events]

    def client(self, key=KEY):
        url, http_client = f"{self.url}/v1", openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE, http_client=http_client)

    def exchange(self, path, body=None, key=KEY, headers=None, method=None, source="127.0.0.1"):
        """The status, text and headers of a GET, or of a POST of JSON, bytes or chunks."""
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, PATIENCE, (source, 0))) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers

    def fetch(self, *arguments, **keywords):
        return self.exchange(*arguments, **keywords)[:2]

    def connect(self, data=b""):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection

    def post_without_reading(self, body, withhold=0, path="/v1/completions", key=KEY):
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(data)}"
        return self.connect(f"{head}\r\n\r\n".encode() + data[: len(data) - withhold])

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        return sum(each.value for family in families for each in family.samples if each[:2] == (name, labels))

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert self.process is None or self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return result

    def wait_until_idle(self):
        self.wait_until(lambda: self.metric("qjax_sequences_running") + self.metric("qjax_sequences_waiting") == 0)
        self.wait_until(lambda: self.metric("qjax_kv_pages_free") == self.metric("qjax_kv_pages") > 0)


@pytest.fixture(scope="session")
def start_server(zoo, tmp_path_factory):
    @contextlib.contextmanager
    def start_server(*flags):
        folder = tmp_path_factory.mktemp("server")
        (folder / "template.jinja").write_text(TEMPLATE)
        command = [sys.executable, "-m", "qjax", "serve", zoo / "ct-w4a16-group128", "--port", 0, "--dtype", "float32"]
        command += ["--served-model-name", "a/tiny", "--api-key", KEY, "--chat-template", folder / "template.jinja"]
        command += ["--no-warmup", "--max-num-seqs", 1, "--max-model-len", 256, "--kv-cache-bytes", 2**20, *flags]
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(map(str, command), stderr=log, cwd=zoo.parents[2], env=environment)
        server = Server(process, folder / "log")
        try:
            found = server.wait_until(lambda: re.search(r"on http://127.0.0.1:(\d+)\n", server.log.read_text()))
            server.port = int(found[1])
            yield server
        finally:
            process.kill()
            process.wait()
        assert "Traceback" not in server.log.read_text()

    return start_server


@pytest.fixture(scope="session")
def server(start_server):
    flags = ["--max-queue-length", 129, "--max-body-bytes", 100_000, "--api-key", "second-key"]
    flags += ["--allowed-origins", "https://App.example:443/", "--allowed-hosts", "llm.example,other.example:80"]
    with start_server(*flags) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="session")
def llm(zoo):
    with qjax.load(zoo / "ct-w4a16-group128", dtype="float32", max_num_seqs=1, max_model_len=256) as llm:
        yield llm


@pytest.fixture
def serve(llm, caplog):
    """Starts a server in this process, with the keywords of `create_app` and of `Limits`."""
    with contextlib.ExitStack() as stack:

        def serve(name="a/tiny", llm=llm, **settings):
            limits = Limits(**{name: settings.pop(name) for name in vars(Limits()) if name in settings})
            app = create_app(llm, name, limits, **{"chat_template": TEMPLATE} | settings)
            instance, listener = running.make_server(app, limits), running.bind("127.0.0.1", 0)
            server = Server(port=listener.getsockname()[1], instance=instance)
            thread = threading.Thread(target=instance.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, instance, "should_exit", True)
            server.wait_until(lambda: instance.started)
            return server

        yield serve
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def script(llm, monkeypatch):
    """Puts words in the model's mouth: each request gets the next of `replies`, and adds its prompt to `prompts`."""
    script, tokenizer = types.SimpleNamespace(replies=[], prompts=[], requests=[], ends=True), llm.tokenizer

    def call(name, /, **arguments):
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"

    def add(requests):
        script.requests += requests
        for request in requests:
            script.prompts.append(tokenizer.decode(request.prompt_token_ids).removeprefix(" "))
            reply = script.replies.pop(0) if script.replies else ""
            if reply is None:  # It waits for ever.
                return
            for token_id in [*(3 + byte for byte in reply.encode()), *[tokenizer.eos_token_id] * script.ends]:
                if request.done:
                    break
                if request.constraint:  # It raises if a client's settings would not let a model write this.
                    request.constraint.advance(token_id)
                request.append(token_id)

    script.call = call
    monkeypatch.setattr(llm.engine, "add", add)
    monkeypatch.setattr(llm._builder, "max_model_len", 8192)
    return script


@pytest.fixture
def agent_server(serve, script, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return serve(chat_template=AGENT_TEMPLATE, clients=Clients(api_keys=[KEY]))
