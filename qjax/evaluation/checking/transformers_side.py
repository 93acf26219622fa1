"""`transformers` as the reference, on the CPU. Only this file needs PyTorch."""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float32

from checkpoints_convert import resolve, some_of
from qjax.evaluation.checking.reference import NUM_TOP, CannotTellError, Probe
from qjax.loading import Source
from qjax.summary import Summary

_FILES_ONLY: dict[str, Any] = {"trust_remote_code": False}
# Without these it runs a plain cache, which the tolerance allows for.
_CACHE_SCALE = re.compile(r"\.(k|v|kv)_scale$|\.[kv]_proj\.output_scale$")


class TransformersReference:
    """Opens the files by itself. `ours` is only asked whether they hold what transformers is known to misread."""

    name = "transformers"
    context: int | None = None

    def __init__(self, source: Source, revision: str | None, dtype: str | None, ours: Summary) -> None:
        files = resolve(source, revision)
        if files.adapter is not None:
            raise CannotTellError(f"{source} is an adapter. Check its base, or the merged model")
        self._ours, self._is_gguf, self._dtype = ours, bool(files.gguf_names), getattr(torch, dtype or "float32")
        self._place: dict[str, Any] = {"pretrained_model_name_or_path": files.name, "revision": files.revision}
        if self._is_gguf:
            (path,) = files.repository.fetch(files.gguf_names[0])
            self._place = {"pretrained_model_name_or_path": Path(path).parent, "gguf_file": path.name}
        self._has_tokenizer = not self._is_gguf and "tokenizer.json" in files.repository
        with _quietly("open this checkpoint"):
            self._model, report = self._open()
        self._refuse_partial_reading(report)
        with _quietly("run this checkpoint"):
            self.rounding = dtype or "float32"
            if self.rounding == "float32" and self._widen_unpacked_weights():
                self.rounding = "bfloat16"
        if not ours.kv_cache_dtype.startswith("fp8") or any(map(_CACHE_SCALE.search, report["missing_keys"])):
            for module in self._model.modules():
                if hasattr(module, "k_scale"):
                    module.quantization_enabled = False  # compressed-tensors' switch

    def likeliest(self, probe: Probe) -> list[dict[int, float]]:
        logits = self._run(probe, logits_to_keep=torch.tensor(probe.positions)).logits[0]
        values, token_ids = logits.float().log_softmax(-1).topk(NUM_TOP)
        return [dict(zip(*pair, strict=True)) for pair in zip(token_ids.tolist(), values.tolist(), strict=True)]

    def layers(self, probe: Probe) -> list[Float32[np.ndarray, "positions width"]]:
        states = self._run(probe, logits_to_keep=1, output_hidden_states=True).hidden_states
        return [each[0, probe.positions].float().numpy() for each in states]

    def token_difference(self, prompt: str | list[dict[str, str]], token_ids: list[int]) -> str | None:
        """Only a tokenizer.json is a reference: transformers guesses at the rules of any other vocabulary."""
        if not self._has_tokenizer:
            return None
        with _quietly("encode text with this checkpoint's tokenizer"):
            encode = self._tokenizer
            if not isinstance(prompt, str):
                encode = functools.partial(self._tokenizer.apply_chat_template, add_generation_prompt=True)
            own = encode(prompt)["input_ids"]
        if own == token_ids:
            return None
        index = next(i for i in range(len(own) + 1) if own[i : i + 1] != token_ids[i : i + 1])
        return f"from token {index} on, qjax has {token_ids[index:][:4]} and transformers {own[index:][:4]}"

    def known_fault(self) -> str | None:
        ropes = [rope for layer in self._ours.config.layers if (rope := getattr(layer.mixer, "rope", None))]
        series = [np.array(rope.frequencies) for rope in ropes]
        if self._is_gguf and not all(np.allclose(each, each[1] ** np.arange(len(each)), 1e-4, 0) for each in series):
            return "it does not read a GGUF file's scaling of RoPE"
        blocks = [(each.shape, each.weights.block_size) for each in self._ours.layers.values() if each.weights]
        if any(block and (np.array(shape[-2:]) % block).any() for shape, block in blocks):
            return "it misreads weights whose last block is partial"
        return None

    def _open(self) -> tuple[Any, dict[str, Any]]:
        config = transformers.AutoConfig.from_pretrained(**self._place, **_FILES_ONLY)
        if older := getattr(config, "compression_config", None):  # llmcompressor 0.1's name, which it no longer reads
            config.quantization_config = older | {"quantization_status": "compressed"}
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        loader = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
        # The eager attention is the only one with every family's sinks and caps.
        options = {"dtype": self._dtype, "attn_implementation": "eager", "output_loading_info": True}
        return loader.from_pretrained(**self._place, **_FILES_ONLY, **options, **{"config": config} if older else {})

    def _widen_unpacked_weights(self) -> bool:
        """compressed-tensors unpacks 4-bit floats to bfloat16 in its first call, which then fails. Were there any?"""
        with contextlib.suppress(RuntimeError):
            self._model(torch.zeros((1, 2), dtype=torch.long))
        narrow = [each for each in self._model.parameters() if each.dtype == torch.bfloat16]
        for each in narrow:
            each.data = each.data.float()
        return bool(narrow)

    def _refuse_partial_reading(self, report: dict[str, Any]) -> None:
        """It only warns, and runs with random weights or without their scales."""

        def is_needed(name: str) -> bool:
            layer = re.search(r"\blayers\.(\d+)\.", name)
            is_for_drafts = layer is not None and int(layer[1]) >= self._ours.config.num_hidden_layers
            return not (is_for_drafts or _CACHE_SCALE.search(name))

        if unread := sorted(filter(is_needed, report["unexpected_keys"])):
            raise CannotTellError(f"transformers cannot open this checkpoint: it leaves out {some_of(unread, 2)}")
        if missing := sorted(filter(is_needed, report["missing_keys"])):
            raise CannotTellError(f"transformers cannot open this checkpoint: it does not find {some_of(missing, 2)}")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return transformers.PreTrainedTokenizerFast.from_pretrained(**self._place, **_FILES_ONLY)

    def _run(self, probe: Probe, **options: Any) -> Any:
        with _quietly("run this checkpoint"):
            return self._model(torch.tensor([probe.token_ids]), **options)


@contextlib.contextmanager
def _quietly(task: str) -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    except Exception as error:  # It and the packages that it calls can raise anything.
        reason = " ".join(str(error).split())[:200].rstrip(".!")
        raise CannotTellError(f"transformers cannot {task}: {type(error).__name__}: {reason}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
