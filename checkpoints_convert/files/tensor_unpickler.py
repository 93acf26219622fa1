"""Reading PyTorch's pickles as descriptions of tensors. Nothing that a pickle names is imported or called."""

import collections
import functools
import io
import pickle
import pickletools
from typing import Any, NamedTuple

STORAGE_TYPES = {
    "BFloat16Storage": "bfloat16",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "ShortStorage": "int16",
}
# Newer types have no storage class. Their tensors name the type themselves.
NEWER_TYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e8m0fnu")


class ForbiddenGlobalError(pickle.UnpicklingError):
    """The pickle asks for something other than a tensor."""


class Storage(NamedTuple):
    key: str
    dtype: str
    length: int


class TensorView(NamedTuple):
    """The offset and the strides count elements of `dtype`."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _typed_tensor(storage: Storage, offset: int, shape: tuple, strides: tuple, *_: object) -> TensorView:
    return TensorView(storage, storage.dtype, offset, shape, strides)


def _untyped_tensor(
    storage: Storage, offset: int, shape: tuple, strides: tuple, _grad: bool, _hooks: object, dtype: str, *_: object
) -> TensorView:
    return TensorView(storage, dtype, offset, shape, strides)


STAND_INS: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch._utils._rebuild_tensor": _typed_tensor,
    "torch._utils._rebuild_tensor_v2": _typed_tensor,
    "torch._utils._rebuild_tensor_v3": _untyped_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.storage.UntypedStorage": "uint8",
    **{f"torch.{name}": dtype for name, dtype in STORAGE_TYPES.items()},
    **{f"torch.{dtype}": dtype for dtype in NEWER_TYPES},
}


class TensorUnpickler(pickle.Unpickler):
    """Reads the one pickle at the stream's position. `storages` has those that it mentions, by key."""

    def __init__(self, stream: io.BytesIO) -> None:
        start = stream.tell()
        # The unpickler allocates whatever a length or a memo index asks for. This pass checks both first.
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if opcode.name.endswith("PUT") and argument is not None and argument > count + 1:
                raise pickle.UnpicklingError("a memo index is out of range")
        end = stream.tell()
        stream.seek(start)
        super().__init__(io.BytesIO(stream.read(end - start)))
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        stand_in = STAND_INS.get(f"{module}.{name}")
        if stand_in is None:
            raise ForbiddenGlobalError(f"{module}.{name}")
        # A pickle can set attributes on what it is given, so it gets a wrapper of its own.
        return functools.partial(stand_in) if callable(stand_in) else stand_in

    def persistent_load(self, reference: Any) -> Storage:
        kind, dtype, key, _device, length, *view = reference
        if kind != "storage" or dtype not in STORAGE_TYPES.values() or any(view):
            raise pickle.UnpicklingError("a storage is of an unknown kind")
        if not isinstance(key, str) or not isinstance(length, int) or length < 0:
            raise pickle.UnpicklingError("a storage has no key or no length")
        return self.storages.setdefault(key, Storage(key, dtype, length))
