"""The config of compressed-tensors: groups of modules, each with a scheme for its weights and one for its inputs."""

import dataclasses
import re

from checkpoints_convert.checkpoint import Sparsity
from checkpoints_convert.files.settings import Settings, is_integer
from checkpoints_convert.formats.common.descriptive_keys import COMPRESSED_TENSORS, OBSERVERS, PRUNING
from checkpoints_convert.formats.common.weight_format import Matrix
from pallas_kernels import InputQuantizer, Scheme

# These formats allow one scheme each, of floats with so many bits, by this strategy, in groups of this size.
FIXED_WEIGHTS = {
    "nvfp4-pack-quantized": (4, "tensor_group", 16),
    "mxfp4-pack-quantized": (4, "group", 32),
    "mxfp8-quantized": (8, "group", 32),
}
STORAGE_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "marlin-24",
    "naive-quantized",
    "pack-quantized",
    *FIXED_WEIGHTS,
)
INTEGER_BITS = tuple(range(1, 9))
# These releases took 2 from each MXFP4 exponent twice.
WRONG_MXFP4 = re.compile(r"0\.12\.|0\.13\.0")
TOP_KEYS = ("config_groups", "format", "ignore", "kv_cache_scheme", "sparsity_config", "attention_input_activations")
ARGUMENT_KEYS = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "actorder")


@dataclasses.dataclass(frozen=True)
class Group:
    """`act_order` means that a column's scale is found through `weight_g_idx`. `inputs` lacks any stored numbers."""

    targets: tuple[str, ...]
    weights: Scheme
    inputs: InputQuantizer | None
    act_order: bool
    format: str


@dataclasses.dataclass(frozen=True)
class CompressedTensorsConfig:
    """`dense_sparsity` describes the zeros of weights that are stored whole."""

    groups: tuple[Group, ...]
    ignore: tuple[str, ...]
    has_kv_scheme: bool
    dense_sparsity: Sparsity | None
    sparse_targets: tuple[str, ...]
    sparse_ignore: tuple[str, ...]

    def dense_sparsity_of(self, matrix: Matrix) -> Sparsity | None:
        targeted = any(_matches(entry, matrix) for entry in self.sparse_targets)
        ignored = any(_matches(entry, matrix) for entry in self.sparse_ignore)
        return self.dense_sparsity if targeted and not ignored else None

    def groups_for(self, matrix: Matrix) -> list[Group]:
        """The groups that cover a module, best first: by exact name, by pattern in alphabetical order, by class."""
        if any(_matches(entry, matrix) for entry in self.ignore):
            return []
        hits = [(target, group) for group in self.groups for target in group.targets if _matches(target, matrix)]
        hits.sort(
            key=lambda hit: (hit[0] not in (matrix.path, *matrix.other_paths), not hit[0].startswith("re:"), hit[0])
        )
        return [group for _, group in hits]


def _matches(entry: str, matrix: Matrix) -> bool:
    if entry.startswith("re:"):
        return any(re.match(entry.removeprefix("re:"), path) for path in (matrix.path, *matrix.other_paths))
    return entry in (matrix.path, *matrix.other_paths, matrix.torch_class)


def read_config(settings: Settings) -> CompressedTensorsConfig:
    sparsity = settings.section("sparsity_config")
    is_dense = sparsity.choice("format", ("dense", "sparse-24-bitmask"), "dense") == "dense"
    structure = sparsity.text("sparsity_structure", "unstructured")
    if settings.section("transform_config"):
        raise settings.unsupported("transform_config", "qjax does not apply rotations")
    settings.refuse_unknown({*TOP_KEYS, *COMPRESSED_TENSORS})
    sparsity.refuse_unknown({"format", "sparsity_structure", "targets", "ignore", *PRUNING})
    sections = settings.section("config_groups")
    groups = []
    for name in sections.values:
        if isinstance(sections.get(name), list):
            raise sections.unsupported(name, "qjax reads groups that spell out their scheme, not named presets")
        group = sections.section(name)
        if "output_activations" in group:
            raise group.unsupported("output_activations", "qjax does not round the outputs of layers")
        group.refuse_unknown(("targets", "weights", "input_activations", "format"))
        if not _covers_only_attention(group):
            groups.append(_read_group(group, settings))
    kv_scheme = _arguments(settings, "kv_cache_scheme")
    for arguments in filter(None, (kv_scheme, _arguments(settings, "attention_input_activations"))):
        _check_kv_scheme(arguments)
    return CompressedTensorsConfig(
        groups=tuple(groups),
        ignore=_module_list(settings, "ignore"),
        has_kv_scheme=bool(kv_scheme),
        dense_sparsity=Sparsity("dense", structure) if sparsity and is_dense else None,
        # Early releases list no modules. They pruned the linear layers but the head.
        sparse_targets=_module_list(sparsity, "targets") if "targets" in sparsity else ("Linear",),
        sparse_ignore=_module_list(sparsity, "ignore") if "targets" in sparsity else ("lm_head",),
    )


def _arguments(holder: Settings, key: str) -> Settings:
    """Stored scales and zero points have types of their own. Only those worked out at run time need the config's."""
    arguments = holder.section(key)
    arguments.refuse_unknown({*ARGUMENT_KEYS, "scale_dtype", "zp_dtype", *OBSERVERS})
    if arguments.get("dynamic") and not _has_mx_scales(arguments):
        scale_type = "torch.float8_e4m3fn" if arguments.get("dynamic") == "local" else "torch.float32"
        arguments.choice("scale_dtype", (scale_type,), scale_type)
        if not arguments.flag("symmetric", True):
            arguments.choice("zp_dtype", ("torch.int8",), "torch.int8")
    return arguments


def _covers_only_attention(group: Settings) -> bool:
    """Such a group calibrates queries and the cache together. Its cache scales are found by their tensors."""
    if "weights" in group or not all(target.endswith("Attention") for target in group.texts("targets")):
        return False
    _check_kv_scheme(_arguments(group, "input_activations"))
    return True


def _read_group(group: Settings, top: Settings) -> Group:
    storage = (group if "format" in group else top).choice("format", STORAGE_FORMATS)
    if "weights" not in group:
        raise group.unsupported("weights", "qjax rounds the inputs only of layers whose weights are quantized")
    weights, inputs = _arguments(group, "weights"), _arguments(group, "input_activations")
    weights.choice("dynamic", (False,), False)
    order = weights.choice("actorder", (False, True, "weight", "static", "group", "dynamic"), False)
    if storage == "mxfp4-pack-quantized" and WRONG_MXFP4.match(str(top.get("version"))):
        raise top.unsupported("version", "that release wrote MXFP4 scales four times too small; use 0.14 or later")
    if storage in FIXED_WEIGHTS:
        weight_scheme = _fixed_scheme(weights, *FIXED_WEIGHTS[storage])
    else:
        weight_scheme = _read_scheme(
            weights, integer_bits=INTEGER_BITS, strategies=("tensor", "channel", "group", "block")
        )
    if storage == "marlin-24":
        weights.choice("type", ("int",), "int")
        weights.choice("num_bits", (4, 8), 8)
        weights.choice("strategy", ("channel", "group"), weight_scheme.strategy)
        weights.choice("symmetric", (True,), True)
    act_order = order in (True, "group", "dynamic")
    return Group(
        _module_list(group, "targets"), weight_scheme, _read_inputs(inputs) if inputs else None, act_order, storage
    )


def _fixed_scheme(arguments: Settings, bits: int, strategy: str, group_size: int) -> Scheme:
    arguments.choice("type", ("float",), "int")
    arguments.choice("num_bits", (bits,), 8)
    arguments.choice("strategy", (strategy,), "group")
    arguments.choice("group_size", (group_size,))
    arguments.choice("symmetric", (True,), True)
    return Scheme(bits, "float", "group", group_size)


def _has_mx_scales(arguments: Settings) -> bool:
    return tuple(map(arguments.get, ("type", "group_size", "scale_dtype"))) == ("float", 32, "torch.uint8")


def _read_inputs(arguments: Settings) -> InputQuantizer:
    is_mx = _has_mx_scales(arguments)
    if is_mx:
        dynamic = arguments.choice("dynamic", (True,), False)
        scheme = _fixed_scheme(arguments, arguments.choice("num_bits", (4, 8), 8), "group", 32)
    elif arguments.get("strategy") == "tensor_group":
        dynamic = arguments.choice("dynamic", ("local",), False)
        scheme = _fixed_scheme(arguments, *FIXED_WEIGHTS["nvfp4-pack-quantized"])
    else:
        dynamic = arguments.choice("dynamic", (False, True), False)
        strategies = ("tensor", "token", "group") if dynamic else ("tensor",)
        scheme = _read_scheme(arguments, integer_bits=(8,), strategies=strategies)
    return InputQuantizer(dataclasses.replace(scheme, dynamic=bool(dynamic)), power_of_two="mx" if is_mx else False)


def _read_scheme(arguments: Settings, *, integer_bits: tuple[int, ...], strategies: tuple[str, ...]) -> Scheme:
    number_type = arguments.choice("type", ("int", "float"), "int")
    group_size = arguments.checked("group_size", is_integer, "an integer", None)
    implied = "tensor" if group_size is None else "group" if group_size > 0 else "channel"
    strategy = arguments.choice("strategy", strategies, implied)
    return Scheme(
        bits=int(arguments.choice("num_bits", integer_bits if number_type == "int" else (8,), 8)),
        type=number_type,
        strategy=strategy,
        group_size=arguments.count("group_size") if strategy == "group" else None,
        block_size=_block_size(arguments) if strategy == "block" else None,
        symmetric=arguments.choice("symmetric", (True, False) if number_type == "int" else (True,), True),
    )


def _block_size(arguments: Settings) -> tuple[int, int]:
    spelled = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", str(arguments.get("block_structure")))
    return (int(spelled[1]), int(spelled[2])) if spelled else arguments.pair("block_structure")


def _check_kv_scheme(arguments: Settings) -> None:
    arguments.choice("type", ("float",), "int")
    arguments.choice("num_bits", (8,), 8)
    arguments.choice("strategy", ("tensor", "attn_head"), "tensor")
    arguments.choice("symmetric", (True,), True)
    arguments.choice("dynamic", (False,), False)


def _module_list(settings: Settings, key: str) -> tuple[str, ...]:
    entries = settings.texts(key, [])
    try:
        for entry in entries:
            if entry.startswith("re:"):
                re.compile(entry.removeprefix("re:"))
    except re.error as error:
        raise settings.invalid(key, f"a list of names and valid patterns ({error})") from error
    return tuple(entries)
