"""A model for EleutherAI's lm-evaluation-harness. It needs the `eval` extra.

Importing this registers it as "qjax", and `python -m qjax.lm_eval` is the harness's own command with that done.
"""

import dataclasses
import json
import os
import random
import re
from collections.abc import Sequence
from typing import Any

from qjax import loading
from qjax.llm import LLM
from qjax.text.conventions import THOUGHTS
from qjax.text.progress import progress_bar
from qjax.text.prompts import ChatPrompt
from qjax.text.template import ChatRenderer
from qjax.text.thoughts import reasoning_after

try:
    import lm_eval.models  # noqa: F401  The harness registers its own models only if no other came first.
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    message = f'qjax.lm_eval needs {error.name}. In qjax\'s folder, run: pip install ".[eval]"'
    raise ModuleNotFoundError(message, name=error.name) from error

__all__ = ["QjaxLM"]

# The harness gives these to every model. The engine makes its own batches, on JAX's devices, and runs no remote code.
_HARNESS_ARGUMENTS = ("batch_size", "max_batch_size", "device", "trust_remote_code")


class _ChatText(str):
    """The harness keeps only the text of a chat, and may pickle that for a later run."""

    prompt: ChatPrompt


@register_model("qjax")
class QjaxLM(TemplateLM):
    """Scores and generates with an `LLM`, or with a source that it loads with the options of `qjax.load`.

    Args:
        max_gen_toks: The most tokens to generate, where a task does not say.
    """

    def __init__(self, pretrained: "LLM | str | os.PathLike[str]", *, max_gen_toks: int = 256, **options: Any) -> None:
        super().__init__()
        options = {name: value for name, value in options.items() if name not in _HARNESS_ARGUMENTS}
        if isinstance(pretrained, LLM) and options:
            raise ValueError(f"The model is already loaded, so it cannot take {', '.join(options)}.")
        self.llm = pretrained if isinstance(pretrained, LLM) else loading.load(pretrained, **options)
        self.tokenizer = self.llm.tokenizer
        self.max_length = self.llm.engine.capacity.max_model_len
        self.max_gen_toks = max_gen_toks
        self._renderer = ChatRenderer(self.tokenizer)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context follows."""
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return re.sub(r"\W", "_", self.tokenizer.name_or_path or str(self.llm.model.config.name_or_path))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if not string:
            return []
        add_special_tokens = add_special_tokens is not False
        return self.llm._builder.encode(string, "the text", add_special_tokens=add_special_tokens, must_fit=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending: dict[str, Any] = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        checked = self._renderer.render(chat_history, None, None, ending, add_special_tokens=False)
        text = _ChatText(self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending))
        text.prompt = dataclasses.replace(checked, token_ids=[])
        return text

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        results = self._score([(context, continuation) for _, context, continuation in requests], disable_tqdm)
        for (texts, _context, _continuation), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._score([window for own in windows for window in own], disable_tqdm))
        results = [float(sum(next(scores)[0] for _ in own)) for own in windows]
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, result)
        return results

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        groups: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(index)
        results = [""] * len(requests)
        for indices in groups.values():
            options = self._generate_options(requests[indices[0]].args[1])
            room = self.max_length - options["max_tokens"]
            if room < 1:
                raise ValueError(f"max_gen_toks={options['max_tokens']} fills max_model_len={self.max_length}.")
            prompts = [self._prompt(requests[index].args[0], room) for index in indices]
            for index, out in zip(indices, self.llm._complete(prompts, None, options), strict=True):
                results[index] = out.text
                self.cache_hook.add_partial("generate_until", requests[index].args, out.text)
        return results

    def _prompt(self, text: str, room: int) -> ChatPrompt:
        """As a chat's, so that a task's stop strings and its metric see the answer without the reasoning."""
        token_ids = (self.tok_encode(text) or [self.prefix_token_id])[-room:]
        if isinstance(text, _ChatText):
            return dataclasses.replace(text.prompt, token_ids=token_ids, continues=True)
        reasoning = reasoning_after(text, THOUGHTS["think"], False)
        return ChatPrompt(token_ids=token_ids, reasoning=reasoning, continues=True)

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        token_ids = self.tok_encode(text, add_special_tokens=False)
        windows = get_rolling_token_windows(token_ids, self.prefix_token_id, self.max_length - 1, context_len=1)
        return list(map(make_disjoint_window, windows))

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]], quiet: bool) -> list[tuple[float, bool]]:
        """Each continuation's log-probability after its context, and whether greedy decoding gives it."""
        if (longest := max((len(continuation) for _, continuation in pairs), default=0)) >= self.max_length:
            raise ValueError(f"A continuation of {longest} tokens does not fit max_model_len={self.max_length}.")
        results = []
        with progress_bar("Scoring", len(pairs), False if quiet else self.llm._progress) as advance:
            for context, continuation in pairs:
                results.append(self._score_one(context, continuation) if continuation else (0.0, True))
                advance()
        return results

    def _score_one(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        token_ids = [*(context or [self.prefix_token_id]), *continuation][-self.max_length :]
        score, count = self.llm.score(token_ids, top_k=1), len(continuation)
        return float(score.logprobs[-count:].sum(dtype=float)), score.top_ids[-count:, 0].tolist() == continuation

    def _generate_options(self, task_options: dict[str, Any]) -> Any:
        given: dict[str, Any] = dict(normalize_gen_kwargs(task_options, self.max_gen_toks))
        if given.pop("num_beams", 1) != 1:
            raise ValueError("This task asks for beam search, which qjax does not have.")
        # The task decides, and not the checkpoint's sampling defaults. The harness seeds `random`.
        options = {"temperature": float(given.pop("do_sample")), "top_k": 0, "top_p": 1, "min_p": 0}
        options |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_tokens": 0}
        options |= {"seed": random.getrandbits(64), "max_tokens": given.pop("max_gen_toks")}
        return options | {"stop": [string for string in given.pop("until") if string]} | given
