"""Python functions that a compiled program calls by name, through XLA's foreign function interface.

JAX's own callbacks cannot be exported, so a program with one would be lowered again at every start. The structures are
the leading fields of those in jaxlib's `include/xla/ffi/api/c_api.h`.
"""

import ctypes
import math
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any, NamedTuple

import jax

_VERSION, _METADATA, _INTERNAL = (0, 3), 1, 13


def _structure(**fields: Any) -> Any:
    own = [("struct_size", c_size_t), ("extension", c_void_p), *fields.items()]
    return type("Structure", (ctypes.Structure,), {"_fields_": own})


_Version = _structure(major=c_int, minor=c_int)
_ErrorArguments = _structure(message=c_char_p, code=c_int)
_StreamArguments = _structure(context=c_void_p, stream=c_void_p)
_Buffer = _structure(dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
_Buffers = _structure(size=c_int64, types=c_void_p, each=POINTER(POINTER(_Buffer)))
_Function = CFUNCTYPE(c_void_p, c_void_p)
_Api = _structure(version=_Version, internal=c_void_p, error=_Function, unused=c_void_p * 3, stream=_Function)
_Frame = _structure(api=POINTER(_Api), context=c_void_p, stage=c_int, operands=_Buffers, results=_Buffers)


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version), ("traits", c_uint32))


class _Extension(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata)))


class Words(NamedTuple):
    """An array of 32-bit numbers in the device's memory."""

    address: int
    size: int


# It gets the CUDA stream, or None on a CPU, the call's first operand and its result.
Handler = Callable[[int | None, Words, Words], None]
# What XLA calls must never be collected.
registered: dict[str, list[Any]] = {}


def register(name: str, handler: Handler) -> None:
    """For `jax.ffi.ffi_call(name, ...)`. On a GPU it is called while the program is being launched."""
    registered[name] = [_for_xla(handler, has_stream=False), _for_xla(handler, has_stream=True)]
    for platform, function in zip(("cpu", "CUDA"), registered[name], strict=True):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(function), platform=platform)


def _for_xla(handler: Handler, *, has_stream: bool) -> Any:
    def call(address: int) -> int | None:
        frame = _Frame.from_address(address)
        if frame.extension and (extension := _Extension.from_address(frame.extension)).type == _METADATA:
            metadata = extension.metadata.contents
            metadata.version, metadata.traits = _Version(ctypes.sizeof(_Version), None, *_VERSION), 0
            return None
        api, found = frame.api.contents, _StreamArguments(ctypes.sizeof(_StreamArguments), None, frame.context)
        if has_stream and (refusal := api.stream(ctypes.byref(found))):
            return refusal
        try:
            handler(found.stream, _first(frame.operands), _first(frame.results))
        except BaseException as error:  # ctypes would print it, and the program would go on
            arguments = _ErrorArguments(ctypes.sizeof(_ErrorArguments), None, repr(error).encode(), _INTERNAL)
            return api.error(ctypes.byref(arguments))
        return None

    return _Function(call)


def _first(buffers: Any) -> Words:
    buffer = buffers.each[0].contents
    return Words(buffer.data, math.prod(buffer.dims[: buffer.rank]))
