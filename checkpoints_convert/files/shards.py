"""Finding the files that hold a repository's tensors."""

from checkpoints_convert.errors import CheckpointError, UnsupportedError, some_of
from checkpoints_convert.files import pytorch_files, safetensors_files
from checkpoints_convert.files.local import read_json
from checkpoints_convert.files.repository import Repository
from checkpoints_convert.files.tensor_pool import RawTensor

# Best first. Each may instead be cut into shards, which an index lists.
STANDARD_NAMES = ("model.safetensors", "pytorch_model.bin")
OTHER_WEIGHT_SUFFIXES = (".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx")


def read_tensors(repository: Repository) -> list[RawTensor]:
    names = weight_file_names(repository)
    if not names:
        raise CheckpointError(f"{repository.label} has no weights: neither {' nor '.join(STANDARD_NAMES)}")
    tensors: list[RawTensor] = []
    for file in repository.weight_files(*names):
        tensors += (pytorch_files if file.path.suffix == ".bin" else safetensors_files).map_tensors(file)
    return tensors


def weight_file_names(repository: Repository) -> list[str]:
    """Empty if the repository has only a config."""
    for name in STANDARD_NAMES:
        if name in repository:
            return [name]
        if f"{name}.index.json" in repository:
            # A repository hands out only the files that it lists, so an index cannot point outside it.
            weight_map = read_json(*repository.fetch(f"{name}.index.json")).section("weight_map")
            return sorted({weight_map.text(tensor) for tensor in weight_map.values})
    loose = [name for name in repository.names if name.endswith(".safetensors") and "/" not in name]
    if len(loose) == 1 and "-of-" not in loose[0]:  # AutoGPTQ's are named like gptq_model-4bit-128g.safetensors
        return loose
    if loose:
        raise CheckpointError(f"{repository.label} has {some_of(loose, 2)}, but no model.safetensors.index.json")
    others = [name for name in repository.names if name.endswith(OTHER_WEIGHT_SUFFIXES) and "model" in name]
    if others:
        raise UnsupportedError(
            f"{repository.label} stores its weights as {some_of(others, 2)}, but qjax reads only safetensors, "
            "pytorch_model.bin and GGUF; save the model again with transformers"
        )
    return []
