"""ModelOpt's fp8, described in config.json or under `quantization` in hf_quant_config.json."""

from checkpoints_convert.files.settings import Settings
from checkpoints_convert.formats.common import descriptive_keys
from checkpoints_convert.formats.fp8 import PER_TOKEN, STATIC, Fp8
from pallas_kernels import InputQuantizer

PER_CHANNEL = "FP8_PER_CHANNEL_PER_TOKEN"
# The shapes of the scales show that `group_size` means nothing to these algorithms.
KNOWN = {"quant_algo", "kv_cache_scheme", "config_groups", "group_size", *descriptive_keys.MODELOPT}
ALLOWED: dict[str, tuple[object, ...]] = {
    "kv_cache_quant_algo": ("FP8",),
    "has_zero_point": (False,),
    "pre_quant_scale": (False,),
}


def read_modelopt(settings: Settings) -> Fp8:
    inner = settings.section("quantization")
    algorithm = (inner if "quant_algo" in inner else settings).choice("quant_algo", ("FP8", PER_CHANNEL))
    settings.refuse_unknown({"quantization", *KNOWN}, ALLOWED)
    inner.refuse_unknown(KNOWN, ALLOWED)
    for part in (settings, inner):
        part.choice("quant_algo", (algorithm,), algorithm)
        if isinstance(part.get("kv_cache_scheme"), dict):
            _check_arguments(part.section("kv_cache_scheme"), "tensor")
        else:
            part.choice("kv_cache_scheme", (None, "FP8"), None)
        groups = part.section("config_groups")
        for group in map(groups.section, groups.values):
            group.refuse_unknown(("weights", "input_activations", "targets"))
            _check_arguments(group.section("weights"), "channel" if algorithm == PER_CHANNEL else "tensor")
            _check_arguments(group.section("input_activations"), "token" if algorithm == PER_CHANNEL else "tensor")
    # ModelOpt may ask for an fp8 cache and yet store no scales for it, so none are promised.
    return Fp8("modelopt", InputQuantizer(PER_TOKEN) if algorithm == PER_CHANNEL else STATIC)


def _check_arguments(arguments: Settings, strategy: str) -> None:
    """They repeat the algorithm in compressed-tensors' words."""
    expected = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy, "dynamic": strategy == "token"}
    arguments.refuse_unknown((), {key: (value,) for key, value in expected.items()})
