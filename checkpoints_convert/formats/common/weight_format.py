"""What a Hugging Face format must provide, and the simplest one: no quantization."""

from typing import Literal, NamedTuple, Protocol

from checkpoints_convert.checkpoint import StoredTensor
from checkpoints_convert.files.tensor_pool import TensorPool
from pallas_kernels import InputQuantizer

# A config may ask for an fp8 cache, whose scales are then all "stored", or else may be left out to mean 1.
Fp8Cache = Literal["stored", "stored or 1"] | None


class Matrix(NamedTuple):
    """A linear layer or an embedding. `torch_class` is "Linear" or "Embedding", as configs name them."""

    path: str
    shape: tuple[int, int]
    torch_class: str
    # What else a config may call it.
    other_paths: tuple[str, ...] = ()


class Converted(NamedTuple):
    weight: StoredTensor
    inputs: InputQuantizer | None = None


class WeightFormat(Protocol):
    """Built from the config alone, so that whatever it refuses is refused before any weights are downloaded."""

    @property
    def fp8_cache(self) -> Fp8Cache: ...

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        """Take every tensor of this matrix but its bias from the pool. Weights are not read yet."""


class Plain:
    fp8_cache = None

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        return Converted(take_float(pool, f"{matrix.path}.weight", matrix.shape))


def take_float(pool: TensorPool, name: str, shape: tuple[int, ...]) -> StoredTensor:
    tensor = pool.take(name, shape)
    return StoredTensor(tensor.dtype, tensor.array, nbytes=tensor.nbytes, outline=tensor.outline)
