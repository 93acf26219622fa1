"""The tiny drafters in `data/`, and their targets. It uses nothing of qjax."""

from pathlib import Path
from typing import NamedTuple

from tests.families import tiny_models as tiny

DATA = Path(__file__).parent / "data"
# The last token of the text lies at this position, so that drafts cross a page's end.
POSITION = 62

LLAMA = tiny.family("llama", "Llama", num_hidden_layers=3)
GEMMA4 = tiny.GEMMA4 | {"sliding_window": 80, "layer_types": ["sliding_attention", "full_attention"]}
QWEN3_5 = tiny.QWEN3_5 | {"num_hidden_layers": 2, "mtp_num_hidden_layers": 1}
DEEPSEEK = tiny.DEEPSEEK | tiny.ONE_LAYER | {"num_nextn_predict_layers": 1}


class Case(NamedTuple):
    """`head_prefix` starts the names of the layer of a head that lies among its model's weights."""

    target: dict
    count: int
    head_prefix: str | None = None


CASES = {
    "eagle3": Case(LLAMA, 3),
    "eagle3.1": Case(LLAMA, 3),
    "dflash": Case(LLAMA, 9),
    "dspark": Case(LLAMA, 4),
    "assistant": Case(GEMMA4, 3),
    "assistant-clusters": Case(GEMMA4, 3),
    "qwen3_5": Case(QWEN3_5, 3, "mtp.layers.0."),
    "deepseek": Case(DEEPSEEK, 3, "model.layers.1."),
}


def head_weights(case):
    """Its layer is like the model's last, with other weights."""
    config, last = case.target, f"model.layers.{case.target['num_hidden_layers'] - 1}."
    own, width = ["enorm", "hnorm", "shared_head.norm", "eh_proj"], config["hidden_size"]
    names = [case.head_prefix + name for name in own]
    if case.head_prefix.startswith("mtp"):
        names = [f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")]
    shapes = {f"{name}.weight": (width,) for name in names} | {f"{names[-1]}.weight": (width, 2 * width)}
    layer = {name: shape for name, shape in tiny.weight_shapes(config).items() if name.startswith(last)}
    return tiny.seeded_weights(config, shapes | {name.replace(last, case.head_prefix): s for name, s in layer.items()})


def write_target(folder, case):
    weights = tiny.seeded_weights(case.target) | (head_weights(case) if case.head_prefix else {})
    return tiny.write_folder(folder, case.target, weights)
