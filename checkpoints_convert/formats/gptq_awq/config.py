"""The configs of GPTQ, of AWQ, and of auto-round, which stores the tensors of either."""

import functools
import re
from collections.abc import Callable

from checkpoints_convert.files.settings import Settings, is_integer
from checkpoints_convert.formats.common import descriptive_keys
from checkpoints_convert.formats.common.module_rules import with_dynamic_rules, with_extra_config
from checkpoints_convert.formats.common.weight_format import Plain, WeightFormat
from checkpoints_convert.formats.gptq_awq.weights import Awq, Gptq, Words, plus_one_in_each_triple, plus_words
from pallas_kernels import Scheme

GPTQ_BITS, AWQ_BITS = (2, 3, 4, 8), (4, 8)
USED = {"bits", "group_size", "sym"}
# Any of the three may come from auto-round, which can also round inputs, or to other types than integers.
ALLOWED: dict[str, tuple[object, ...]] = {
    "pack_dtype": ("int32",),
    "act_bits": (16, 32),
    "data_type": ("int", "int_sym", "int_asym"),
}
# With inputs of 16 bits or more, these mean nothing.
IDLE = {"act_data_type", "act_dynamic", "act_group_size", "act_sym"}
KNOWN = USED | IDLE | descriptive_keys.INTEGERS
# By auto-round's `packing_format`, the layout of the same tensors in GPTQ's or AWQ's words.
PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "gemm",
    "auto_round:awq": "gemm",
}


def read_gptq(settings: Settings) -> WeightFormat:
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    layout = settings.choice(key, ("gptq", "gptq_v2"), "gptq")
    allowed = ALLOWED | {"format": (layout,), "checkpoint_format": (layout,), "method": ("gptq",)}
    allowed |= {"is_marlin_format": (False,), "awq_gemm_checkpoint": (False,)}
    release = _gptqmodel_release(settings)

    def read(own: Settings) -> Gptq:
        own.refuse_unknown({"desc_act", "dynamic", *KNOWN}, allowed)
        # Stored zero points are right whatever `sym` would have said.
        scheme = _read_scheme(own, GPTQ_BITS, symmetric=own.flag("sym", False))
        # Older releases treat every module as if it had the default width.
        bits = int(settings.get("bits")) if release and release < (7, 3, 2) else scheme.bits
        return Gptq(
            scheme, _first_version_zeros(bits, release) if layout == "gptq" else None, own.flag("desc_act", False)
        )

    return with_dynamic_rules(settings, read)


def read_awq(settings: Settings) -> WeightFormat:
    return with_dynamic_rules(settings, _read_awq_layer)


def read_auto_round(settings: Settings) -> WeightFormat:
    return with_extra_config(settings, _read_auto_round_layer)


def _read_awq_layer(settings: Settings) -> Awq:
    if settings.get("backend") == "llm-awq":
        raise settings.unsupported("backend", "qjax reads only AutoAWQ's layout")
    allowed = ALLOWED | dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm", "GEMM"))
    # Zero points are always stored, and columns are never reordered.
    known = {"w_bit", "q_group_size", "zero_point", "desc_act", "dynamic", "export", *KNOWN}
    settings.refuse_unknown(known, allowed | {"method": ("awq",), "pack_method": ("reorder",)})
    settings.section("export").refuse_unknown(descriptive_keys.QUARK_EXPORT, {"pack_method": ("reorder",)})
    keys = ("w_bit", "q_group_size") if "w_bit" in settings and "bits" not in settings else ("bits", "group_size")
    return Awq(_read_scheme(settings, AWQ_BITS, *keys, symmetric=False))


def _read_auto_round_layer(settings: Settings) -> WeightFormat:
    known = {"packing_format", "extra_config", *KNOWN}
    if settings.get("bits") in (16, 32):
        settings.refuse_unknown(known, ALLOWED | {"data_type": (settings.get("data_type"),)})
        return Plain()
    settings.refuse_unknown(known, ALLOWED)
    layout = PACKINGS[settings.choice("packing_format", tuple(PACKINGS), "auto_round:auto_gptq")]
    if layout == "gemm":
        return Awq(_read_scheme(settings, (4,), symmetric=False))
    scheme = _read_scheme(settings, GPTQ_BITS, symmetric=settings.flag("sym", False))
    return Gptq(scheme, _first_version_zeros(scheme.bits) if layout == "gptq" else None)


def _read_scheme(
    settings: Settings,
    widths: tuple[int, ...],
    bits_key: str = "bits",
    group_key: str = "group_size",
    *,
    symmetric: bool,
) -> Scheme:
    bits = int(settings.choice(bits_key, widths))
    size = settings.checked(group_key, lambda n: is_integer(n) and (n > 0 or n == -1), "positive or -1")
    if size == -1:
        return Scheme(bits, "int", "channel", symmetric=symmetric)
    return Scheme(bits, "int", "group", size, symmetric=symmetric)


def _gptqmodel_release(settings: Settings) -> tuple[int, ...] | None:
    found = re.search(
        r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(settings.section("meta").get("quantizer")).lower()
    )
    return tuple(map(int, found.groups())) if found else None


def _first_version_zeros(bits: int, release: tuple[int, ...] | None = None) -> Callable[[Words], Words]:
    """The format "gptq" stores zero points less one. Taken from a whole word, that makes a 0 borrow from the next."""
    if bits != 3:
        return functools.partial(plus_words, (sum(1 << shift for shift in range(0, 32, bits)),))
    if release and release < (7,):  # these took away other numbers than ones, and added them back on loading
        return functools.partial(plus_words, (0x24924924, 0x92492492, 0x49249249))
    return plus_one_in_each_triple
