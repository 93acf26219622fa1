"""The rows of the speed table: the work that each one times, and its best peer on one H100."""

import dataclasses
import fnmatch
from collections.abc import Sequence
from typing import Literal, NamedTuple

SEPARATELY, PUBLISHED, THIS_RUN = "measured separately", "published", "measured in this run"
DERIVED = "derived from published figures"
_TINY_DIVISOR = 16


class Peer(NamedTuple):
    name: str
    figure: float
    origin: str


class Model(NamedTuple):
    """A shape and a format of `qjax bench`."""

    shape: str
    format: str
    kv_cache_dtype: str = "model"


@dataclasses.dataclass(frozen=True)
class Work:
    """`batch` is how many sequences run at once, or a product's rows. `requests` is how many there are in all."""

    kind: Literal["decode", "prefill", "requests", "gemm", "attention"]
    batch: int = 1
    input_len: int = 128
    output_len: int = 128
    requests: int = 1

    def scaled_down(self) -> "Work":
        sizes = {name: -(-size // _TINY_DIVISOR) for name, size in vars(self).items() if name != "kind"}
        return Work(self.kind, **sizes)

    def shortened(self) -> "Work":
        """Work that compiles the same programs, and ends within seconds."""
        return dataclasses.replace(self, requests=1, output_len=2) if self.kind == "requests" else self


@dataclasses.dataclass(frozen=True)
class Row:
    """One figure. Its name is "group/what", and the rows of a group share a process and a model.

    Attributes:
        chart_label: Puts the row in the chart.
        rival: A row that becomes this one's peer if it is quicker than `peer`.
        share_of: The figure is this row's share of the bandwidth limit, over that of the row named.
    """

    name: str
    title: str
    work: Work
    peer: Peer | None = None
    chart_label: str | None = None
    rival: str | None = None
    share_of: str | None = None

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]


_8B = "llama-3-8b"
# The groups that run through `llm.generate`.
MODELS = {
    **{name: Model(_8B, name) for name in ("q4_k_m", "iq4_xs", "q8_0", "w4a16", "fp8", "w8a8", "fp8_block", "bf16")},
    "long-context": Model(_8B, "q4_k_m", "fp8"),
    "throughput": Model(_8B, "fp8", "fp8"),
    **{shape: Model(shape, "w4a16") for shape in ("qwen2.5-7b", "llama-3.2-1b", "llama-3-70b")},
    **{shape: Model(shape, "q4_k_m") for shape in ("qwen3.8-27b", "qwen3-30b-a3b", "gemma-4-31b", "gemma-4-26b-a4b")},
    **{shape: Model(shape, "fp8_block") for shape in ("qwen3.6-35b-a3b", "glm-4.7-flash")},
    "qwen3-30b-a3b-fp8": Model("qwen3-30b-a3b", "fp8_block"),
    "gpt-oss-20b": Model("gpt-oss-20b", "mxfp4"),
}
# These time a Hopper kernel, so they have no tiny form.
KERNEL_GROUPS = ("gemm", "attention")

_DECODE, _PREFILL = Work("decode"), Work("prefill", input_len=2048, output_len=1)
_LONG_PREFILL = dataclasses.replace(_PREFILL, input_len=4096)
_REQUESTS = Work("requests", batch=512, input_len=1000, output_len=1000, requests=2000)
_NIM = Peer("NVIDIA NIM, fp8", 227, PUBLISHED)
_BEST_4_BIT_PREFILL = Peer("llama.cpp, IQ4_XS", 12_840, SEPARATELY)
_FP8_PREFILL = Peer("TensorRT-LLM", 55_000, DERIVED)


def _llama_cpp(figure: float) -> Peer:
    return Peer("llama.cpp", figure, SEPARATELY)


def _decode(group: str, weights: str, peer: Peer, rival: str | None = None) -> Row:
    return Row(f"{group}/decode", f"Decode, batch 1, {weights}", _DECODE, peer, weights, rival)


def _batch(size: int, peer: float) -> Row:
    title = f"Decode, batch {size}, GGUF Q4_K_M"
    return Row(f"q4_k_m/batch-{size}", title, Work("decode", size), _llama_cpp(peer))


def _prefill(group: str, weights: str, peer: Peer) -> Row:
    return Row(f"{group}/prefill", f"Prefill 2048, {weights}", _PREFILL, peer)


def _gemm(rows: int, peer: Peer | None) -> Row:
    title = f"Block-fp8 GEMM, M {rows}, over cuBLAS, worst shape"
    return Row(f"gemm/{rows}", title, Work("gemm", rows), peer)


def _carry_over(shape: str, model: str) -> Row:
    title = f"{model}, W4A16: share of the bandwidth limit, over the 8B's"
    return Row(f"{shape}/decode", title, _DECODE, share_of="w4a16/decode")


def _family(group: str, model: str, *batches: int, **more: Work) -> list[Row]:
    titles = {
        "decode": "decode, batch 1",
        **{f"batch-{size}": f"decode, batch {size}" for size in batches},
        "deep": "decode, depth 32,768",
        "prefill": "prefill 4096",
        "requests": "2000 requests of 1000 in, 1000 out: output tokens",
    }
    works = {"decode": _DECODE} | {f"batch-{size}": Work("decode", size) for size in batches} | more
    return [Row(f"{group}/{name}", f"{model}: {titles[name]}", work) for name, work in works.items()]


_ROWS = [
    _decode("q4_k_m", "GGUF Q4_K_M", _llama_cpp(268)),
    _decode("iq4_xs", "GGUF IQ4_XS", _llama_cpp(321)),
    _decode("q8_0", "GGUF Q8_0", _llama_cpp(232)),
    _decode("w4a16", "W4A16", Peer("SGLang", 255, PUBLISHED)),
    _decode("fp8", "fp8", _NIM),
    Row("fp8_block/decode", "Decode, batch 1, fp8 blocks", _DECODE, _NIM),
    _decode("w8a8", "W8A8", _NIM),
    _decode("bf16", "bf16", Peer("vLLM", 155, PUBLISHED), rival="transformers/decode"),
    _batch(8, 1_963),
    _batch(32, 3_292),
    _batch(128, 5_154),
    Row(
        "long-context/decode",
        "Decode, GGUF Q4_K_M, fp8 cache, depth 32,768",
        Work("decode", input_len=32_768),
        Peer("llama.cpp, f16 cache", 170, SEPARATELY),
    ),
    _prefill("q4_k_m", "GGUF Q4_K_M", _BEST_4_BIT_PREFILL),
    _prefill("iq4_xs", "GGUF IQ4_XS", _BEST_4_BIT_PREFILL),
    _prefill("w4a16", "W4A16", _BEST_4_BIT_PREFILL),
    _prefill("fp8", "fp8", _FP8_PREFILL),
    _prefill("fp8_block", "fp8 blocks", _FP8_PREFILL),
    Row(
        "throughput/requests",
        "2000 requests of 1000 in, 1000 out, fp8 with an fp8 cache: output tokens",
        _REQUESTS,
        Peer("TensorRT-LLM", 15_220, PUBLISHED),
    ),
    _gemm(4096, Peer("DeepGEMM", 1.17, PUBLISHED)),
    *(_gemm(rows, Peer("cuBLAS", 1, THIS_RUN)) for rows in (1, 16, 64, 128)),
    Row(
        "attention/prefill",
        "Paged causal attention, fp8 cache, 8192 tokens, over cuDNN in bf16",
        Work("attention", input_len=8192),
        Peer("cuDNN", 1, THIS_RUN),
    ),
    _carry_over("qwen2.5-7b", "Qwen2.5-7B"),
    _carry_over("llama-3.2-1b", "Llama-3.2-1B"),
    _carry_over("llama-3-70b", "Llama-3-70B"),
    *_family("qwen3.8-27b", "Qwen3.8-27B, Q4_K_M", prefill=_LONG_PREFILL),
    *_family("qwen3.6-35b-a3b", "Qwen3.6-35B-A3B, fp8 blocks", 16, prefill=_LONG_PREFILL),
    *_family("qwen3-30b-a3b", "Qwen3-30B-A3B, Q4_K_M", 8, 32, prefill=_LONG_PREFILL),
    *_family("qwen3-30b-a3b-fp8", "Qwen3-30B-A3B, fp8 blocks", prefill=_LONG_PREFILL),
    *_family("gemma-4-31b", "Gemma 4 31B, Q4_K_M"),
    *_family("gemma-4-26b-a4b", "Gemma 4 26B-A4B, Q4_K_M"),
    *_family("gpt-oss-20b", "gpt-oss-20b", requests=_REQUESTS),
    *_family("glm-4.7-flash", "GLM-4.7-Flash, fp8 blocks", deep=Work("decode", input_len=32_768)),
    Row("transformers/decode", "Peer: transformers, bf16, static cache, compiled: decode, batch 1", _DECODE),
    Row("transformers/prefill", "Peer: transformers, bf16: prefill 2048", _PREFILL),
]
ROWS = {row.name: row for row in _ROWS}


def select(names: Sequence[str]) -> dict[str, list[Row]]:
    """The rows of each group that `names` ask for, each as a row, a group or a pattern such as "*/prefill"."""
    groups: dict[str, list[Row]] = {}
    for name in names:
        if not (rows := [row for row in _ROWS if name == row.group or fnmatch.fnmatchcase(row.name, name)]):
            raise ValueError(f"{name!r} is no row or group. The rows are {', '.join(ROWS)}.")
        for row in rows:
            if row not in groups.setdefault(row.group, []):
                groups[row.group].append(row)
    return groups
