"""Packed weights, a paged cache, and the operations on them, each with an XLA form and most with a Hopper kernel.

Other packages import only from here.
"""

from pallas_kernels.arrays.basics import AnyArray, ceil_div, namespace, pad_to, round_up
from pallas_kernels.arrays.bit_planes import Planes, pack_planes, plane_fields, unpack_planes
from pallas_kernels.arrays.grid import Grid, grid_shape, product
from pallas_kernels.arrays.quantized_array import Encoding, QuantizedArray
from pallas_kernels.arrays.quantizers import InputQuantizer, RowCut, quantize, round_weights, to_codes
from pallas_kernels.arrays.ranking import Ranking
from pallas_kernels.arrays.rearrange import (
    can_concatenate,
    concatenate_columns,
    concatenate_rows,
    slice_columns,
    slice_rows,
    take_rows,
)
from pallas_kernels.arrays.scheme import NumberType, Scheme
from pallas_kernels.arrays.stacks import Stacking, each_expert, quantize_each, restacked, stackable, view_rows
from pallas_kernels.arrays.sums import Norm, Sum
from pallas_kernels.attention.api import AttentionChoice, attend, attend_texts, explain_attention, paged_attention
from pallas_kernels.attention.heads import Heads, Rotation
from pallas_kernels.attention.pages import PAGE_SIZE, KVFormat, KVPages, init_kv_pages, pages_for, write_kv
from pallas_kernels.attention.places import STRIP, Places, Texts
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.block_fp8.api import per_block_cast_to_fp8, per_token_group_quant_fp8, w8a8_block_fp8_matmul
from pallas_kernels.experts.api import Experts, Weighing, explain_experts, prepare_experts, route_experts
from pallas_kernels.linear.api import explain_linear, matmul, prepare, quantized_matmul, widen
from pallas_kernels.linear.projection import Linear, for_several_products, project, project_each
from pallas_kernels.recurrent.api import delta_rule, delta_rule_texts, explain_delta
from pallas_kernels.recurrent.tokens import DeltaState, DeltaTokens
from pallas_kernels.target import Target, default_device
from pallas_kernels.trials import try_attention, try_experts, try_linear

__all__ = [
    "PAGE_SIZE",
    "STRIP",
    "AnyArray",
    "AttentionChoice",
    "DeltaState",
    "DeltaTokens",
    "Encoding",
    "Experts",
    "Grid",
    "Heads",
    "InputQuantizer",
    "KVFormat",
    "KVPages",
    "Linear",
    "Norm",
    "NumberType",
    "Places",
    "Planes",
    "QuantizedArray",
    "Ranking",
    "Rotation",
    "RowCut",
    "Scheme",
    "Scoring",
    "Stacking",
    "Sum",
    "Target",
    "Texts",
    "Weighing",
    "attend",
    "attend_texts",
    "can_concatenate",
    "ceil_div",
    "concatenate_columns",
    "concatenate_rows",
    "default_device",
    "delta_rule",
    "delta_rule_texts",
    "each_expert",
    "explain_attention",
    "explain_delta",
    "explain_experts",
    "explain_linear",
    "for_several_products",
    "grid_shape",
    "init_kv_pages",
    "matmul",
    "namespace",
    "pack_planes",
    "pad_to",
    "paged_attention",
    "pages_for",
    "per_block_cast_to_fp8",
    "per_token_group_quant_fp8",
    "plane_fields",
    "prepare",
    "prepare_experts",
    "product",
    "project",
    "project_each",
    "quantize",
    "quantize_each",
    "quantized_matmul",
    "restacked",
    "round_up",
    "round_weights",
    "route_experts",
    "slice_columns",
    "slice_rows",
    "stackable",
    "take_rows",
    "to_codes",
    "try_attention",
    "try_experts",
    "try_linear",
    "unpack_planes",
    "view_rows",
    "w8a8_block_fp8_matmul",
    "widen",
    "write_kv",
]
