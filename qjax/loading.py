"""From a checkpoint's name to an `LLM`."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import gc
import glob
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from checkpoints_convert import (
    Checkpoint,
    GenerationDefaults,
    StoredAdapter,
    load_tokenizer,
    read_adapter_files,
    read_kv_scales_file,
    read_source,
    read_tokenizer,
    resolve,
)
from qjax import checks
from qjax.calibration import calibrate, read_texts
from qjax.compiling import pause, persistent_compiles
from qjax.drafting.pairing import paired
from qjax.drafting.sources import Draft, open_drafter
from qjax.engine.adapters import Adapters
from qjax.engine.capacity import Capacity
from qjax.engine.drafts import MOST_DRAFTS
from qjax.engine.planning import CacheOptions, plan_cache, refuse_what_cannot_fit
from qjax.engine.programs import Programs
from qjax.llm import LLM
from qjax.model import Decoder
from qjax.model.mesh import outside_any_mesh
from qjax.sampling.options import refuse_unknown
from qjax.text.progress import progress_bar
from qjax.text.prompts import Prompt
from qjax.trials import after_trials
from qjax.weights import ModelOptions, build_model, outline_model
from qjax.weights.adapters import with_stored_adapter
from qjax.weights.recipes import Quantization, Recipe
from qjax.weights.saving import with_saved_options

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Source = str | os.PathLike[str]
# What the driver shows on Linux, and on Windows under WSL.
NVIDIA_DEVICES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so*")
_SECONDS_FOR_A_FIRST_ANSWER = 2
_NEVER = 2**30


@dataclasses.dataclass(kw_only=True)
class _EngineOptions:
    """The options of `load` that do not describe the model."""

    calibration: Any = None
    quantization_param_path: Source | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    kv_cache_bytes: int | None = None
    enable_prefix_caching: bool = True
    max_loras: int | None = None
    max_lora_rank: int | None = None
    draft: Draft = "auto"
    num_speculative_tokens: int | None = None
    generation_config: Literal["auto"] | None = "auto"
    enforce_eager: bool = False
    progress: bool | None = None
    take_free_memory: bool = False
    compile_ahead: bool = True

    def __post_init__(self) -> None:
        self.calibration = None if self.calibration is None else read_texts(self.calibration)
        if not isinstance(self.quantization_param_path, str | os.PathLike | None):
            raise checks.refusal("quantization_param_path", "a path", self.quantization_param_path)
        self.max_model_len = checks.optional_integer("max_model_len", self.max_model_len, minimum=2)
        self.max_num_seqs = checks.optional_integer("max_num_seqs", self.max_num_seqs, minimum=1)
        self.kv_cache_bytes = checks.optional_integer("kv_cache_bytes", self.kv_cache_bytes, minimum=1)
        self.max_loras = checks.optional_integer("max_loras", self.max_loras, minimum=1)
        self.max_lora_rank = checks.optional_integer("max_lora_rank", self.max_lora_rank, minimum=1)
        if not isinstance(self.draft, str | os.PathLike | None):
            raise checks.refusal("draft", "'auto', 'ngram', a Hub id, a path or None", self.draft)
        count = checks.optional_integer("num_speculative_tokens", self.num_speculative_tokens, minimum=1)
        if count is not None and (count > MOST_DRAFTS or self.draft is None):
            raise checks.refusal("num_speculative_tokens", f"at most {MOST_DRAFTS}, and given with a draft", count)
        self.num_speculative_tokens = count
        if self.generation_config not in ("auto", None):
            raise checks.refusal("generation_config", "'auto' or None", self.generation_config)
        self.enable_prefix_caching = checks.flag("enable_prefix_caching", self.enable_prefix_caching)
        self.enforce_eager = checks.flag("enforce_eager", self.enforce_eager)
        self.progress = None if self.progress is None else checks.flag("progress", self.progress)


def load(
    source: Source,
    *,
    revision: str | None = None,
    tokenizer: "Source | PreTrainedTokenizerBase | None" = None,
    dtype: DTypeLike = "auto",
    quantization: Quantization = None,
    calibration: Source | Sequence[Prompt] | None = None,
    kv_cache_dtype: str = "auto",
    quantization_param_path: Source | None = None,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    kv_cache_bytes: int | None = None,
    enable_prefix_caching: bool = True,
    tensor_parallel_size: int = 1,
    mesh: Mesh | None = None,
    tensor_axis: str | None = "model",
    data_axis: str | tuple[str, ...] | None = "data",
    adapter: Source | None = None,
    max_loras: int | None = None,
    max_lora_rank: int | None = None,
    draft: Draft = "auto",
    num_speculative_tokens: int | None = None,
    generation_config: Literal["auto"] | None = "auto",
    backend: str = "auto",
    attention_backend: str = "auto",
    enforce_eager: bool = False,
    progress: bool | None = None,
) -> LLM:
    """Loads a checkpoint with its weights still packed.

    Args:
        source: A Hub id, "repo:Q4_K_M", "repo/file.gguf", a folder or a .gguf file.
        revision: A branch, tag or commit on the Hub.
        tokenizer: Another source to take the tokenizer from, or a `transformers` tokenizer.
        dtype: Of the activations: "bfloat16", "float16" or "float32". "auto" is float32 on a CPU.
        quantization: Quantizes a float checkpoint as it loads: a name such as "w4a16" or "ptpc_fp8", a `Scheme`, or a
            mapping from layer patterns to those or None, such as {"*": "w5a16-g64", "lm_head": "w8a16"}.
        calibration: A text file, or a list of texts or of token ids. With them, `quantization` rounds by GPTQ, and
            static inputs and an fp8 cache get their scales.
        kv_cache_dtype: "model", "fp8" ("fp8_e4m3") or "fp8_e5m2". "auto" is fp8 if the checkpoint has cache scales.
        quantization_param_path: A kv_cache_scales.json, for an fp8 cache.
        max_model_len: The most tokens in a prompt and its completion. By default the model's own, or what fits.
            With linear or YaRN scaling it may be as long as the scaling reaches.
        max_num_seqs: The most sequences that run at once.
        kv_cache_bytes: The size of the KV cache, on each device.
        enable_prefix_caching: Whether a request may reuse the cached start of an earlier one.
        tensor_parallel_size: The devices among which each layer is shared.
        mesh: Your own devices instead, with any axes.
        tensor_axis: The mesh's axis along which layers are shared, or None.
        data_axis: Its axis or axes along which the model's pure functions share batches, or None.
        adapter: A LoRA adapter in PEFT's format: a folder or a Hub id. It replaces any that `source` holds.
        max_loras: The most adapters that `add_adapter` may hold. Within this and `max_lora_rank`, it compiles nothing.
        max_lora_rank: Their largest rank. A limit that is not given grows when it must, which compiles again.
        draft: Guesses tokens for the model to check several at a time, which changes none: "ngram", the source of a
            drafter or of a small model, or "auto" for the checkpoint's own head, and failing that "ngram".
        num_speculative_tokens: The most drafts in a step. The engine takes fewer, or none, where that is quicker.
        generation_config: None ignores the checkpoint's sampling defaults, but not its end tokens.
        backend: "pallas" (the best kernels for the card), "mma" (those for any card since Ampere) or "xla". "auto"
            picks for each operation.
        attention_backend: "pallas", "xla" or "cudnn", for attention alone.
        enforce_eager: Runs each step without its outer `jit`, for debugging.
        progress: Whether to show progress bars and compiles. By default only in a terminal or a notebook.

    Raises:
        CheckpointError: The checkpoint is missing or broken, or (`UnsupportedError`) qjax cannot run it.
        ValueError: An option is wrong, or the model or its cache cannot fit in memory.
    """
    return _load(**locals())


def load_for_serving(source: Source, **options: Any) -> LLM:
    """`load` for a process that does nothing else: by default, the KV cache takes the memory that is free."""
    inspect.signature(load).bind(source, **options)
    return _load(source, **options, take_free_memory=True)


def from_checkpoint(checkpoint: Checkpoint, tokenizer: "PreTrainedTokenizerBase | None", **options: Any) -> LLM:
    """`load` for a checkpoint that is already open. Without a tokenizer, prompts are token ids and text is empty."""
    return _build(checkpoint, lambda: tokenizer, *_checked_options(options))


def generate(source_or_llm: Source | LLM, prompt: Any, **options: Any) -> Any:
    """`LLM.generate` in one line. Given a source, it also takes the options of `load`, and closes the model after."""
    if isinstance(source_or_llm, LLM):
        return source_or_llm.generate(prompt, **options)
    load_options = {name: options.pop(name) for name in inspect.signature(load).parameters if name in options}
    refuse_unknown(options.keys() - {"n"})
    with load(source_or_llm, **load_options) as llm:
        return llm.generate(prompt, **options)


def _load(source: Source, *, revision: str | None = None, tokenizer: object = None, **options: Any) -> LLM:
    if not isinstance(source, str | os.PathLike):
        raise checks.refusal("source", "a Hub id or a path", source)
    if not isinstance(revision, str | None):
        raise checks.refusal("revision", "a branch, tag or commit", revision)
    model_options, engine_options = _checked_options(options)
    _warn_of_an_unused_card()
    own_tokenizer = None if tokenizer is None else _given_tokenizer(tokenizer)
    files = resolve(source, revision)
    adapter = None if files.adapter is None or model_options.adapter is not None else read_adapter_files(files.adapter)
    return _build(
        read_source(files),
        lambda: read_tokenizer(files) if own_tokenizer is None else own_tokenizer,
        model_options,
        engine_options,
        adapter,
    )


def _warn_of_an_unused_card() -> None:
    is_chosen = jax.config.jax_platforms or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_chosen and jax.default_backend() == "cpu" and any(map(glob.glob, NVIDIA_DEVICES)):
        warnings.warn(
            "This machine has an NVIDIA GPU, but JAX cannot use it, so qjax runs on the CPU. Install qjax[cuda] if "
            "nvidia-smi shows driver 580 or later, and qjax[cuda12] for an older driver or a card from before Turing. "
            "JAX_PLATFORMS=cpu chooses the CPU.",
            stacklevel=4,
        )


def _checked_options(options: dict[str, Any]) -> tuple[ModelOptions, _EngineOptions]:
    names = [field.name for field in dataclasses.fields(ModelOptions) if field.name in options]
    model, engine = ModelOptions(**{name: options.pop(name) for name in names}), _EngineOptions(**options)
    if engine.quantization_param_path is not None and model.kv_cache_dtype == "model":
        raise ValueError(
            "quantization_param_path gives the scales of an fp8 cache, but kv_cache_dtype is 'model'. Leave one out."
        )
    if engine.calibration is None and Recipe.of(model.quantization).is_static:
        raise ValueError("This quantization has static input scales, which need calibration= to measure them.")
    return model, engine


def _given_tokenizer(tokenizer: object) -> "PreTrainedTokenizerBase":
    from transformers import PreTrainedTokenizerBase  # Slow to import, and not needed with `from_checkpoint`.

    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        return load_tokenizer(tokenizer)
    raise checks.refusal("tokenizer", "a Hub id, a path or a transformers tokenizer", tokenizer)


@contextlib.contextmanager
def _no_full_collections() -> Iterator[None]:
    """Imports and a vocabulary make a million objects that stay, and Python would go through them again and again."""
    young, middle, old = gc.get_threshold()
    with contextlib.ExitStack() as stack:
        if old != _NEVER:  # or another thread is loading too
            stack.callback(gc.set_threshold, young, middle, old)
            gc.set_threshold(young, middle, _NEVER)
        yield


@outside_any_mesh
def _build(
    checkpoint: Checkpoint,
    get_tokenizer: Callable[[], "PreTrainedTokenizerBase | None"],
    model_options: ModelOptions,
    options: _EngineOptions,
    adapter: StoredAdapter | None = None,
) -> LLM:
    model_options = with_saved_options(model_options, checkpoint)
    context = checkpoint.config.longest_context
    if options.max_model_len is not None and options.max_model_len > context:
        raise checks.refusal("max_model_len", f"at most this model's context of {context}", options.max_model_len)
    checkpoint = dataclasses.replace(checkpoint, config=checkpoint.config.for_context(options.max_model_len))
    if options.quantization_param_path is not None:
        kv_scales = read_kv_scales_file(options.quantization_param_path, checkpoint.config)
        checkpoint = dataclasses.replace(checkpoint, kv_scales=kv_scales)

    wanted = CacheOptions(**{field.name: getattr(options, field.name) for field in dataclasses.fields(CacheOptions)})
    refuse_what_cannot_fit(checkpoint, model_options, wanted)
    model_options = after_trials(checkpoint, model_options, options.progress)
    get_tokenizer = functools.cache(get_tokenizer)
    drafter = open_drafter(options.draft, checkpoint, model_options, get_tokenizer)
    if options.calibration is not None:
        with persistent_compiles():
            checkpoint = calibrate(checkpoint, model_options, options.calibration, get_tokenizer(), options.progress)
        model_options = dataclasses.replace(model_options, quantization=None)

    def programs_for(model: Decoder, foreseen: Capacity | None = None) -> Programs:
        built = None if drafter is None else drafter.build(model)
        capacity = plan_cache(paired(model, built), wanted, checkpoint, model_options, foreseen)
        drafts = options.num_speculative_tokens
        return Programs(model, capacity, eager=options.enforce_eager, drafter=built, drafts=drafts)

    ahead = options.compile_ahead and not options.enforce_eager and not model_options.target.is_cpu
    with _no_full_collections(), contextlib.ExitStack() as loading:
        is_plain, foreseen = adapter is None and model_options.adapter is None, None
        sources = [checkpoint, *filter(None, [drafter and drafter.checkpoint])]
        if ahead and is_plain and all(each.outline for source in sources for each in source.tensors.values()):
            # The real model takes over the compiles that turn out to fit it, which is nearly always all.
            outline = outline_model(checkpoint, model_options)
            early = programs_for(outline)
            foreseen = early.capacity
            loading.enter_context(contextlib.closing(early)).compile_ahead(only_first=True)
        # Importing transformers takes as long as reading a large model.
        reader = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="qjax-tokenizer")
        tokenizer = reader.submit(get_tokenizer)
        reader.shutdown(wait=False)
        loading.enter_context(persistent_compiles())
        with progress_bar("Loading weights", len(checkpoint.tensors), options.progress) as advance:

            def on_tensor() -> None:
                advance()
                if tokenizer.done() or not ahead:
                    tokenizer.result()  # so that a broken one does not wait for the weights

            model = build_model(checkpoint, model_options, on_tensor)
        if adapter is not None:
            model = with_stored_adapter(model, adapter)
        programs = programs_for(model, foreseen)
        if ahead:
            programs.compile_ahead(only_first=True)
        concurrent.futures.wait([tokenizer])
    defaults = checkpoint.generation
    if options.generation_config is None:
        defaults = GenerationDefaults(eos_token_ids=defaults.eos_token_ids)
    adapters = Adapters(options.max_loras, options.max_lora_rank)
    llm = LLM(programs, tokenizer.result(), defaults=defaults, adapters=adapters, progress=options.progress)
    if ahead:
        pause(_SECONDS_FOR_A_FIRST_ANSWER)
        programs.compile_ahead()
    return llm
