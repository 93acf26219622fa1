"""The line over which a guided run tells the host each step's tokens, and gets the next step's masks.

A program `post`s before a step's layers and `ask`s after them. Neither stops a GPU: the thread that launches the run
waits in `ask`, once it has queued the layers, and the engine works out the masks while they are computed.
"""

import concurrent.futures
import contextlib
import ctypes
import functools
import itertools
import queue
import threading
from ctypes import c_size_t, c_void_p
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from pallas_kernels import Target, ceil_div
from qjax.compiling import handlers
from qjax.compiling.handlers import Words

_POST, _ASK = "qjax_post", "qjax_ask"
_WITHOUT_TIMING = 2

_numbers = itertools.count()
_open: dict[int, "Line"] = {}


class Line:
    """The engine's end, for one run. Once it is closed the run makes its way to its end without masks."""

    def __init__(self) -> None:
        self.number = next(_numbers) % 2**31
        self._heard: queue.SimpleQueue[np.ndarray] = queue.SimpleQueue()
        self._masks: queue.SimpleQueue[tuple[np.ndarray, bool] | None] = queue.SimpleQueue()

    def open(self) -> int:
        """Gives the number by which a program reaches it."""
        _open[self.number] = self
        return self.number

    def close(self) -> None:
        _open.pop(self.number, None)
        self._masks.put(None)

    def answer(self, allowed: UInt32[np.ndarray, "B words"], stops: bool) -> None:
        self._masks.put((allowed, stops))

    def listen(self, launched: concurrent.futures.Future[Any]) -> Int32[np.ndarray, " words"]:
        """What the next step posted. It raises the run's error, if that ends first."""
        while True:
            with contextlib.suppress(queue.Empty):
                return self._heard.get(timeout=0.1)
            if launched.done() and launched.result()[-1].is_ready() and self._heard.empty():
                jax.block_until_ready(launched.result())
                raise RuntimeError("A run ended without asking for its masks.")


def reaches(target: Target) -> bool:
    return target.is_cpu or target.capability > 0


def post(message: Int32[Array, " words"], tokens: Int32[Array, " B"]) -> Int32[Array, " B"]:
    """`message` begins with a line's number. Whatever uses the `tokens` that this gives back comes after it."""
    return jax.ffi.ffi_call(_POST, jax.ShapeDtypeStruct(tokens.shape, tokens.dtype), input_output_aliases={1: 0})(
        message, tokens
    )


def ask(
    message: Int32[Array, " words"], logits: Float32[Array, "B V"]
) -> tuple[UInt32[Array, "B words"], Bool[Array, ""]]:
    """The masks for `logits`, which depend on the `message` that was posted, and whether the run is to stop."""
    size = len(logits) * ceil_div(logits.shape[1], 32) + 1
    answer = jax.ffi.ffi_call(_ASK, jax.ShapeDtypeStruct((size,), jnp.uint32))(message, logits)
    return answer[:-1].reshape(len(logits), -1), answer[-1] > 0


def _posted(stream: int | None, message: Words, _: Words) -> None:
    if stream is not None:
        pinned, arrival = _staging(threading.get_ident(), stream, _POST, message.size)
        _cuda("cuMemcpyAsync", pinned, c_void_p(message.address), c_size_t(4 * message.size), c_void_p(stream))
        _cuda("cuEventRecord", arrival, c_void_p(stream))


def _asked(stream: int | None, message: Words, answer: Words) -> None:
    source, target = c_void_p(message.address), c_void_p(answer.address)
    if stream is not None:
        source, arrival = _staging(threading.get_ident(), stream, _POST, message.size)
        target, _ = _staging(threading.get_ident(), stream, _ASK, answer.size)
        _cuda("cuEventSynchronize", arrival)  # by which time the last answer has left its place, too
    heard, said = _in_place(source, message.size), _in_place(target, answer.size)
    if line := _open.get(int(heard[0])):
        line._heard.put(heard[1:].astype(np.int32))
    if line and (given := line._masks.get()):
        said[:-1], said[-1] = given[0].ravel(), given[1]
    else:
        said[:] = 2**32 - 1
    if stream is not None:
        _cuda("cuMemcpyAsync", c_void_p(answer.address), target, c_size_t(said.nbytes), c_void_p(stream))


def _in_place(address: c_void_p, size: int) -> UInt32[np.ndarray, " size"]:
    return np.frombuffer((ctypes.c_uint32 * size).from_address(address.value or 0), np.uint32)


@functools.cache
def _staging(thread: int, stream: int, call: str, size: int) -> tuple[c_void_p, c_void_p]:
    """Pinned memory and an event, which are kept. A copy to or from other memory would wait for the stream."""
    pinned, event = c_void_p(), c_void_p()
    _cuda("cuMemHostAlloc", ctypes.byref(pinned), c_size_t(4 * size), 0)
    _cuda("cuEventCreate", ctypes.byref(event), _WITHOUT_TIMING)
    return pinned, event


def _cuda(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}.")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


handlers.register(_POST, _posted)
handlers.register(_ASK, _asked)
