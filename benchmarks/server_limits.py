"""Send `qjax serve` the costliest requests and connections, under caps on its memory and on time.

    python benchmarks/server_limits.py [--only PATTERN] [--max-growth-mb 500] [--max-seconds 60] [--max-wait 10]

During each case, another client asks for /health and for one token, again and again. It fails if the server's memory
grows past the cap, if a case outlasts its cap, if that client waits too long, or if any answer is a 5xx. Linux only.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import re
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from server_process import TINY, server
from serving import HOST

STALL_TIMEOUT = 3
CONTEXT = 8192
POST = f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}\r\n".encode()
HEALTH = f"GET /health HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n\r\n".encode()

# A status, or "closed" if none came, and the bytes received.
Outcome = tuple[str, int]
Client = Callable[[int], Awaitable[Outcome]]


def sending(data: bytes, *, trickles: bool = False, hangs_up: bool = False) -> Client:
    async def client(port: int) -> Outcome:
        reader, writer = await asyncio.open_connection(HOST, port)
        status, size = "closed", 0
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            writer.write(data)
            if hangs_up:
                await writer.drain()
                return await asyncio.sleep(0.1, ("hung up", 0))
            while not reader.at_eof():
                try:
                    more = await asyncio.wait_for(reader.read(2**20), 0.5)
                except TimeoutError:
                    writer.write(b"a" * trickles)
                else:
                    status, size = more[9:12].decode() if more and not size else status, size + len(more)
        return status, size

    return client


def posting(body: dict[str, Any], route: str = "completions", **manner: bool) -> Client:
    data = json.dumps({"max_tokens": 1, **body}, separators=(",", ":")).encode()
    head = POST.replace(b"completions", route.encode()) + b"Connection: close\r\nContent-Length: %d\r\n\r\n" % len(data)
    return sending(head + data, **manner)


def cases() -> dict[str, list[Client]]:
    def following(schema: dict[str, Any], **manner: bool) -> Client:
        return posting({"prompt": "A", "response_format": schema}, **manner)

    def optional(count: int, name: str) -> dict[str, Any]:
        return {"type": "object", "properties": {f"{name}_{i}": {"type": "string"} for i in range(count)}}

    def chat(messages: list[dict[str, str]], **more: Any) -> Client:
        return posting({"messages": messages, **more}, "chat/completions")

    chain = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(3000)} | {"d3000": {"type": "null"}}
    echo = {"prompt": [5 + i % 400 for i in range(4000)], "echo": True, "logprobs": 20, "max_tokens": 0}
    text, turns = "word " * 830_000, [{"role": role, "content": "a"} for role in ("user", "assistant")]
    return {
        "Echo of 4,000 tokens with `logprobs: 20`": [posting(echo)],
        "The same with `n: 128`": [posting(echo | {"n": 128})],
        "The same with `n: 23`, the most allowed": [posting(echo | {"n": 23})],
        "The same, streamed": [posting(echo | {"n": 23, "stream": True})],
        "A prompt of 4 MB": [posting({"prompt": text})],
        "16 chats of 4 MB": [chat([{"role": "user", "content": text}])] * 16,
        "4 chats of 120,000 messages": [chat(turns * 60_000)] * 4,
        "8 bodies of a million empty lists": [posting({"prompt": "A", "metadata": [[]] * 10**6})] * 8,
        "A schema with a chain of 3,000 `$ref`s": [following({"$defs": chain, "$ref": "#/$defs/d0"})],
        "4 schemas of 5,000 optional properties": [following(optional(5000, f"a{i}")) for i in range(4)],
        "32 schemas of 600": [following(optional(600, f"b{i}")) for i in range(32)],
        "200 such, whose senders hang up": [following(optional(600, f"c{i}"), hangs_up=True) for i in range(200)],
        "5,000 connections that send nothing": [sending(b"")] * 5000,
        "500 that trickle their headers": [sending(POST + b"X: ", trickles=True)] * 500,
        "500 that trickle their bodies": [sending(POST + b"Content-Length: 99999\r\n\r\n", trickles=True)] * 500,
        "100 that send all but the end of 4 MB": [sending(POST + b"Content-Length: 4000001\r\n\r\n" + b" " * 4_000_000)]
        * 100,
    }


def megabytes(pid: int, field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


async def run_case(clients: list[Client], pid: int, port: int, caps: argparse.Namespace) -> str:
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before, start = megabytes(pid, "VmRSS"), time.perf_counter()
    outcomes = asyncio.gather(*(client(port) for client in clients))

    async def longest_wait(client: Client) -> float:
        longest = 0.0
        while not (longest and outcomes.done()):
            asked = time.perf_counter()
            if (status := (await client(port))[0]) != "200":
                sys.exit(f"Failed: the other client got {status}.")
            longest = max(longest, time.perf_counter() - asked)
            if megabytes(pid, "VmHWM") - before > caps.max_growth_mb:
                sys.exit(f"Failed: memory grew by more than {caps.max_growth_mb} MB.")
            await asyncio.sleep(0.05)
        return longest

    async with asyncio.timeout(caps.max_seconds):
        waits = await asyncio.gather(longest_wait(sending(HEALTH)), longest_wait(posting({"prompt": "A"})))
    seconds, growth = time.perf_counter() - start, max(0, megabytes(pid, "VmHWM") - before)
    statuses = collections.Counter(status for status, _ in outcomes.result())
    size = sum(size for _, size in outcomes.result()) / 1e6
    row = f"{', '.join(sorted(statuses))}{f', {size:.0f} MB' * (size > 1)} | {seconds:.1f} | {growth:.0f} | "
    row += " | ".join(f"{wait:.2f}" for wait in waits)
    if max(waits) > caps.max_wait or any(status.startswith("5") for status in statuses):
        sys.exit(f"Failed: {row}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="runs the cases whose names match this pattern")
    parser.add_argument("--max-growth-mb", type=float, default=500)
    parser.add_argument("--max-seconds", type=float, default=60)
    parser.add_argument("--max-wait", type=float, default=10)
    caps = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(TINY, folder, dirs_exist_ok=True)
        config = json.loads((TINY / "config.json").read_text()) | {"max_position_embeddings": CONTEXT}
        Path(folder, "config.json").write_text(json.dumps(config))
        with server(folder, "--max-num-seqs", 2, "--stall-timeout", STALL_TIMEOUT) as (process, port):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
            print("| Case | Answer | Seconds | Memory gained (MB) | `/health` (s) | One token (s) |", flush=True)
            print("|---|---|---|---|---|---|")
            try:
                for name, clients in cases().items():
                    if re.search(caps.only, name):
                        print(f"| {name} | {asyncio.run(run_case(clients, process.pid, port, caps))} |", flush=True)
            finally:
                process.kill()


if __name__ == "__main__":
    main()
