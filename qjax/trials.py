"""Kernels that we have not run on this kind of card are tried before a model uses them. Verdicts are kept on disk."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np

from checkpoints_convert import Checkpoint, StoredTensor, spec
from pallas_kernels import (
    InputQuantizer,
    KVFormat,
    QuantizedArray,
    Scheme,
    Scoring,
    Target,
    default_device,
    explain_attention,
    explain_linear,
    quantize,
    try_attention,
    try_experts,
    try_linear,
)
from qjax.compiling import cache, persistent_compiles
from qjax.compiling.recipe import code_versions
from qjax.text.progress import progress_bar
from qjax.weights import ModelOptions
from qjax.weights.recipes import Rounding

# Rounding to 16 bits gives up to a third of this.
MOST_ERROR = 0.03
PASSED, CRASHED = "passed", "the process ended during the trial"
RUN_CAPABILITIES = (9.0,)


class Trial(NamedTuple):
    """`case` has all that decides which code runs."""

    operation: str
    case: str
    error: Callable[[], float]


def after_trials(checkpoint: Checkpoint, options: ModelOptions, progress: bool | None) -> ModelOptions:
    """With XLA for each operation whose kernel has failed."""
    target, failed = options.target, dict[str, None]()
    if target.why_no_kernel() or target.capability in RUN_CAPABILITIES:
        return options
    trials = {each[:2]: each for each in (*_of_weights(checkpoint, options), *_of_mixers(checkpoint, options))}
    folder = folder_for(target)
    with progress_bar("Trying kernels", len(trials), progress if trials else False) as advance, persistent_compiles():
        for trial in trials.values():
            if trial.operation not in failed and (verdict := _verdict(trial, folder)) != PASSED:
                failed[trial.operation] = None
                warnings.warn(
                    f"The {trial.operation} kernel failed on this {target.name} for {trial.case}: {verdict}. XLA runs "
                    "that operation, more slowly. Please report what `qjax doctor` prints.",
                    stacklevel=6,
                )
            advance()
    return (
        dataclasses.replace(options, backend=dataclasses.replace(target, failed=tuple(failed))) if failed else options
    )


def folder_for(target: Target) -> Path | None:
    """Another card, driver, qjax or JAX starts afresh."""
    driver = default_device().client.platform_version
    key = _digest(target.name, target.capability, driver, code_versions())
    return None if (programs := cache.programs_folder()) is None else programs.with_name("qjax-trials") / key


def verdicts(folder: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(kept := json.loads((folder / "verdicts.json").read_bytes()), dict):
            return kept
    return {}


def _verdict(trial: Trial, folder: Path | None) -> str:
    name = f"{trial.operation}, {trial.case}"
    with contextlib.ExitStack() as stack:
        if folder is not None:
            with contextlib.suppress(OSError, NotImplementedError):  # Some network drives have no locks.
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(folder / "lock"))
        kept = {} if folder is None else verdicts(folder)
        if name not in kept:
            _keep(folder, kept | {name: CRASHED})  # A bad kernel may take the process with it.
            try:
                kept[name] = _judged(trial)
            finally:
                _keep(folder, kept)
        return kept[name]


def _keep(folder: Path | None, kept: dict[str, str]) -> None:
    if folder is not None:
        with contextlib.suppress(OSError):
            (folder / "verdicts.json").write_text(json.dumps(kept, indent=1), "utf-8")


def _judged(trial: Trial) -> str:
    try:
        error = trial.error()
    except (jax.errors.JaxRuntimeError, NotImplementedError, AssertionError, ValueError) as problem:
        if "RESOURCE_EXHAUSTED" in str(problem):  # which says nothing of the kernel
            raise
        return f"{type(problem).__name__}: {' '.join(str(problem).split())[:300]}"
    return PASSED if error <= MOST_ERROR else f"it differs from XLA by {error:.2g} of the largest result"


def _of_weights(checkpoint: Checkpoint, options: ModelOptions) -> Iterator[Trial]:
    """One for each format and width."""
    config, target, roundings = checkpoint.config, options.target, options.roundings(checkpoint.config)
    dtype = options.activation_dtype(config.dtype)
    # The smallest of each kind comes last, and so is the one that is read.
    for tensor in sorted({*spec.tensors(config), config.head}, key=lambda each: (-each.shape[0], each.path)):
        is_experts, width, name = tensor.kind == "experts", tensor.shape[-1], config.weight_name(tensor)
        if not tensor.multiplies:
            continue
        stored, rounding = checkpoint.tensors[name], roundings.get(name)
        form = stored.source if rounding is None else rounding.name
        if rounding is None and stored.outline is not None:
            if not isinstance(w := stored.outline(), QuantizedArray):
                continue
            form += f" ({_digest(w.scheme, w.encoding, [(each.block[1], each.values.dtype) for each in w.grids])[:6]})"
        own = checkpoint.input_schemes.get(tensor.path)
        inputs = _like(rounding.inputs if rounding is not None else None if own is None else own.scheme, is_experts)
        if inputs is not None:
            form += f" with rounded inputs ({_digest(inputs.scheme)[:6]})"
        error = functools.partial(_error_of_weight, stored, rounding, inputs, is_experts, dtype, target)
        yield Trial("experts" if is_experts else "linear", f"{form}, {width} wide, {dtype}", error)


def _like(scheme: Scheme | None, is_experts: bool) -> InputQuantizer | None:
    """A rounding that a kernel may do itself, with any stored scale made to suit a trial's inputs."""
    if scheme is None or scheme.bits != 8 or not scheme.symmetric or (is_experts and not scheme.dynamic):
        return None
    return InputQuantizer(scheme, None if scheme.dynamic else np.asarray(0.03, np.float32))


def _error_of_weight(
    stored: StoredTensor,
    rounding: Rounding | None,
    inputs: InputQuantizer | None,
    is_experts: bool,
    dtype: np.dtype,
    target: Target,
) -> float:
    w: Any = stored.read()
    if rounding is not None and not isinstance(w, QuantizedArray):
        w = quantize(w[:256], rounding.weights, search=rounding.search)
    if not isinstance(w, QuantizedArray) or _is_refused(w, dtype, target):
        return 0.0
    return (try_experts if is_experts else try_linear)(w, dtype, target, inputs)


def _is_refused(w: QuantizedArray, dtype: np.dtype, target: Target) -> bool:
    """Building the model will say why."""
    try:
        return bool(explain_linear(w, dtype, target))
    except ValueError:
        return True


def _of_mixers(checkpoint: Checkpoint, options: ModelOptions) -> Iterator[Trial]:
    target, dtype = options.target, options.activation_dtype(checkpoint.config.dtype)
    cache_dtype = options.cache_dtype(dtype, checkpoint.kv_scales is not None)
    for mixer in dict.fromkeys(checkpoint.config.attention.values()):
        size, group = mixer.head_size, mixer.heads // mixer.kv_heads
        scales: Any = np.array([[0.5, 0.25]], np.float32) if cache_dtype.itemsize == 1 else None
        stored = KVFormat(cache_dtype, scales, mixer.latent if isinstance(mixer, spec.Latent) else None)
        choice = explain_attention(dtype, stored, size, mixer.soft_cap, target, sinks=mixer.sinks)
        if choice.single == "mma":
            scoring = Scoring.of(size, None, mixer.window and 100, mixer.soft_cap)
            error = functools.partial(try_attention, group, size, stored, scoring, dtype, target, sinks=mixer.sinks)
            extras = "".join(f", {name}" for name in ("window", "soft_cap", "sinks") if getattr(mixer, name))
            yield Trial("attention", f"{group} heads of {size}, {cache_dtype} cache{extras}, {dtype}", error)


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
