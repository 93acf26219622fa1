"""One run's figures, as text or JSON."""

import dataclasses
import json

from qjax.summary import format_bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """Rates are medians, and count the whole batch. The prefill figures are None if prefill was skipped.

    Attributes:
        layers_on_kernels: Of `layers`, the linear layers that run on a Pallas kernel.
        reused_first_token_seconds: With the first `reused_tokens` of the prompt cached. None for a prompt of one page.
        step_bytes: What a decode step must read: every linear layer's weights, and the cache at its mean length.
        bandwidth_share: `step_bytes` times steps per second, over `bandwidth`.
        compile_seconds: How much longer the first calls took than the later ones.
        peak_bytes_after_decode: Since the process began, loading included. On a CPU, of the whole process.
    """

    model: str
    format: str | None
    device: str
    jax_version: str
    dtype: str
    kv_cache_dtype: str
    attention: dict[str, str]
    layers: int
    layers_on_kernels: int
    batch_size: int
    input_len: int
    output_len: int
    prefill_len: int
    temperature: float
    repeats: int
    decode_tokens_per_second: float
    prefill_tokens_per_second: float | None
    first_token_seconds: float | None
    reused_first_token_seconds: float | None
    reused_tokens: int
    step_bytes: int
    bandwidth: float
    bandwidth_share: float
    load_seconds: float
    compile_seconds: float
    weight_bytes: int
    cache_bytes: int
    peak_bytes_after_decode: int
    peak_bytes_after_prefill: int | None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def __str__(self) -> str:
        attention = ", ".join(f"{backend} for {phase}" for phase, backend in self.attention.items())
        lines = {
            "model": self.model + (f", random {self.format} weights" if self.format else ""),
            "device": f"{self.device}, jax {self.jax_version}",
            "linears": f"{self.layers_on_kernels} of {self.layers} on Pallas kernels, {self.dtype} activations",
            "attention": f"{attention}, {self.kv_cache_dtype} cache",
            "decode": f"{self.decode_tokens_per_second:,.1f} tokens/s (batch {self.batch_size}, "
            f"{self.input_len} in, {self.output_len} out, temperature {self.temperature:g})",
            "bandwidth": f"{self.bandwidth_share:.0%} of the limit "
            f"({format_bytes(self.step_bytes)} a step, {format_bytes(self.bandwidth)}/s)",
            "prefill": "skipped",
            "1st token": "skipped",
            "load": f"{self.load_seconds:.1f} s",
            "compile": f"{self.compile_seconds:.1f} s",
            "memory": f"weights {format_bytes(self.weight_bytes)}, cache {format_bytes(self.cache_bytes)}",
            "peak": f"{format_bytes(self.peak_bytes_after_decode)} after decode",
        }
        if self.prefill_tokens_per_second is not None and self.peak_bytes_after_prefill is not None:
            lines["prefill"] = f"{self.prefill_tokens_per_second:,.0f} tokens/s ({self.prefill_len} tokens)"
            lines["peak"] += f", {format_bytes(self.peak_bytes_after_prefill)} after prefill"
        if self.first_token_seconds is not None:
            lines["1st token"] = f"{1000 * self.first_token_seconds:,.1f} ms"
        if self.reused_first_token_seconds is not None:
            lines["1st token"] += (
                f", or {1000 * self.reused_first_token_seconds:,.1f} ms with {self.reused_tokens} tokens reused"
            )
        return "\n".join(f"{name:<10} {text}" for name, text in lines.items())
