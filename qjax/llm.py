"""A loaded model, ready to generate."""

import collections
import contextlib
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack, cast, overload

from checkpoints_convert import GenerationDefaults
from qjax import checks
from qjax.drafting.chains import Mtp
from qjax.engine.adapters import Adapters
from qjax.engine.engine import Engine
from qjax.engine.hosts import spans_processes
from qjax.engine.programs import Programs
from qjax.engine.request_builder import RequestBuilder
from qjax.engine.scores import Score, score_all
from qjax.model import Decoder
from qjax.sampling.options import Each, GenerateOptions, LibraryOptions, for_each_prompt
from qjax.summary import Summary, format_bytes, summarize
from qjax.text import prompts
from qjax.text.messages import Tool
from qjax.text.outputs import Completion, Piece
from qjax.text.progress import progress_bar
from qjax.text.prompts import Chat, ChatPrompt, Prompt
from qjax.text.reply import ReplyParser, parse_reply
from qjax.weights import saving
from qjax.weights.adapters import adapters_of
from qjax.weights.updating import with_weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class LLM:
    """A model with its tokenizer and KV cache. `qjax.load` makes one."""

    def __init__(
        self,
        programs: Programs,
        tokenizer: "PreTrainedTokenizerBase | None",
        *,
        defaults: GenerationDefaults,
        adapters: Adapters,
        progress: bool | None = None,
    ) -> None:
        model, capacity = programs.model, programs.capacity
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._progress = progress
        self._adapters = adapters
        self._builder = RequestBuilder(
            tokenizer,
            defaults,
            vocab_size=model.config.vocab_size,
            max_model_len=capacity.max_model_len,
            adapters=adapters,
        )
        model.num_tokens = self._builder.num_tokens  # for `generate_tokens`, which sees no tokenizer
        self.engine = Engine(programs, self._builder.num_tokens, progress=progress)
        if adapters.room is not None:
            self.engine.make_room(adapters.room)
        self._summary: Summary | None
        self._renew_summary()

    @property
    def model(self) -> Decoder:
        """The model as a Flax NNX module and pytree. Assign another of the same shape to generate with that."""
        return self.engine.model

    @model.setter
    def model(self, model: Decoder) -> None:
        if not isinstance(model, Decoder):
            raise checks.refusal("llm.model", "a qjax model", model)
        if self.adapters and _linear_shapes(model) != _linear_shapes(self.model):
            raise ValueError("The new model's linear layers differ from the old one's. Remove the adapters first.")
        self.engine.use_model(model)
        self._renew_summary()

    def update_weights(self, tree: Any) -> None:
        """Takes float weights by their Hugging Face names, all or some, and quantizes each as its layer is.

        `tree` is a flat or nested dict of JAX or NumPy arrays, none of which is kept. This assigns `llm.model`, unless
        it raises. Only the first call with such a tree compiles.
        """
        self.model = with_weights(self.model, tree)

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """The `transformers` tokenizer."""
        if self._tokenizer is None:
            raise AttributeError("This model was built without a tokenizer.")
        return self._tokenizer

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The tokens that end a completion, as the checkpoint and its tokenizer list them. For `generate_tokens`."""
        return self._builder.eos_token_ids

    @property
    def adapters(self) -> list[str]:
        """The names that `adapter=` takes, in the order in which they were added."""
        return self._adapters.names

    def add_adapter(self, name: str, source: str | os.PathLike[str], *, revision: str | None = None) -> None:
        """Reads a LoRA adapter from a folder or a Hub id, for calls that give its name as `adapter=`.

        It replaces any of the same name. Requests that are under way finish with the one that they began with.
        """
        self._adapters.add(name, source, revision, self.model, self.engine.make_room)

    def remove_adapter(self, name: str) -> None:
        """Requests that are under way still finish with it."""
        self._adapters.remove(name)

    @overload
    def generate(self, prompt: Prompt, *, n: None = None, **options: Unpack[LibraryOptions]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Prompt, *, n: int, **options: Unpack[LibraryOptions]) -> list[Completion]: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, n: None = None, **options: Unpack[LibraryOptions]
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, n: int, **options: Unpack[LibraryOptions]
    ) -> list[list[Completion]]: ...
    def generate(self, prompt: Any, *, n: int | None = None, **options: Unpack[LibraryOptions]) -> Any:
        """Continues a prompt, which is text or token ids. A list of prompts gives a list of results, in order.

        `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty` default to the checkpoint's own settings.
        Without a temperature from either, decoding is greedy.

        Every option but `n` also takes a list with a value for each prompt. For `stop`, `stop_token_ids` and
        `choices`, that is a list with a list or a None in it: a flat list holds for all prompts.

        Args:
            n: Gives a list of this many completions for each prompt, in place of one.
            max_tokens: 256 by default. None or -1 means the rest of the context.
            min_tokens: No end token or stop string ends the completion until it has this many tokens.
            temperature: 0 is greedy.
            top_k: Keeps this many of the likeliest tokens. 0 or -1 is off.
            top_p: Keeps the fewest tokens that together have this probability, and at least one. 1 is off.
            min_p: Keeps tokens at least this share as likely as the likeliest. 0 is off.
            seed: An integer. With a list, each prompt draws as if it were alone.
            repetition_penalty: Scales down the logits of tokens in the prompt or the completion. 1 is off.
            presence_penalty: Subtracted from the logit of each token that is in the completion.
            frequency_penalty: Subtracted once for every time that a token is in the completion.
            logit_bias: `{token id: number}`, added to the logits.
            stop: A string, or a list of them, that ends the completion. In a chat, it ends only the answer.
            stop_token_ids: Tokens that end the completion, besides the model's end tokens.
            ignore_eos: Runs past the model's end tokens.
            logprobs: Reports the log-probabilities of this many of the likeliest tokens, and of the chosen one.
            response_format: A JSON schema that the text must follow, plain, in one of OpenAI's forms or as a
                pydantic class.
            regex: A regular expression that the whole text must match.
            choices: A list of strings, one of which the text must be.
            adapter: The name of one from `add_adapter`. None is `llm.model` as it is.
            add_special_tokens: Lets the tokenizer add its BOS to a text prompt. True by default.
            skip_special_tokens: Leaves control tokens out of the text. True by default.
        """
        prompt = checks.plain(prompt)
        if _is_batch(prompt):
            return self._complete(prompt, n, options)
        return self._complete([prompt], n, options)[0]

    def chat(
        self,
        messages: Chat | Sequence[Chat],
        *,
        tools: Sequence[Tool] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        n: int | None = None,
        **options: Unpack[LibraryOptions],
    ) -> Any:
        """Answers a list of `{"role": ..., "content": ...}` messages. A list of such chats gives a list of results.

        Options and results are those of `generate`, but `add_special_tokens` is off, since the template adds them.
        A result's `reasoning` and `tool_calls` are kept out of its `text`.

        Args:
            tools: Functions that the model may call, each `{"type": "function", "function": {"name": ..., ...}}`.
            chat_template: A Jinja template to use in place of the tokenizer's.
            chat_template_kwargs: Variables for the template, such as `{"enable_thinking": False}`.
            continue_final_message: Goes on from the end of the last message, in place of answering it.
        """
        is_batch = _is_batch(messages)
        chats = messages if is_batch else [messages]
        rendered = [
            self._builder.render(chat, own, tools=tools, template=chat_template, variables=chat_template_kwargs)
            for chat, own in zip(chats, for_each_prompt(options, len(chats)), strict=True)
        ]
        results = self._complete(rendered, n, options)
        return results if is_batch else results[0]

    def stream(
        self,
        prompt_or_messages: Prompt | Chat,
        *,
        tools: Sequence[Tool] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[LibraryOptions],
    ) -> Iterator[Piece]:
        """Yields one completion of a prompt or a chat as it is made. The options are those of `generate` and `chat`."""
        prompt = checks.plain(prompt_or_messages)
        if prompts.is_batch(prompt) or "n" in options:
            raise ValueError("stream makes one completion of one prompt. Use generate or chat for a list or for n.")
        (own,) = for_each_prompt(options, 1)
        if prompts.is_chat(prompt):
            chat = self._builder.render(
                prompt, own, tools=tools, template=chat_template, variables=chat_template_kwargs
            )
            return _parsed(self.engine.stream(*self._builder.build([chat], 1, own)), ReplyParser(chat))
        if any(given is not None for given in (tools, chat_template, chat_template_kwargs)):
            raise ValueError("tools, chat_template and chat_template_kwargs need a list of messages, not a prompt.")
        return self.engine.stream(*self._builder.build([prompt], 1, own))

    @overload
    def score(self, prompt: Prompt, *, top_k: int = 0, adapter: Each[str | None] = None) -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, prompt: Sequence[Prompt], *, top_k: int = 0, adapter: Each[str | None] = None) -> list[Score]: ...
    def score(self, prompt: Any, *, top_k: int = 0, adapter: Each[str | None] = None) -> Any:
        """The log-probability of each token of a prompt, which is text or token ids. A list of prompts gives a list.

        Args:
            top_k: Also reports this many of the likeliest tokens at each place.
            adapter: As in `generate`: one name, or one for each prompt.
        """
        model, max_model_len = self.model, self.engine.capacity.max_model_len
        top_k = checks.integer("top_k", top_k, minimum=0)
        if top_k > model.config.vocab_size:
            raise checks.refusal("top_k", f"at most the vocabulary's size, {model.config.vocab_size}", top_k)
        prompt = checks.plain(prompt)
        is_batch = _is_batch(prompt)
        batch = []
        for index, each in enumerate(prompt if is_batch else [prompt]):
            name = f"prompt {index}" if is_batch else "the prompt"
            if isinstance(each, str) and self._tokenizer is not None:
                prompts.refuse_unfit_text(each, self._tokenizer, name, max_model_len)
            batch.append(self._text_to_score(each, name))
            if len(batch[-1]) > max_model_len:
                raise ValueError(
                    f"{name.capitalize()} has {len(batch[-1])} tokens, more than max_model_len={max_model_len}. "
                    "Score it in parts, or load the model with a larger max_model_len."
                )
        options = for_each_prompt(LibraryOptions(adapter=adapter), len(batch))
        scores = score_all(self.engine, batch, top_k, [self._adapters.find(own.get("adapter")) for own in options])
        return scores if is_batch else scores[0]

    def warmup(self) -> None:
        """Compiles every shape of step now, so that no later generation waits for a compile."""
        self.engine.warmup()

    def summary(self) -> Summary:
        """How each layer is stored, and which kernel runs it."""
        model = self.model  # which raises if it is closed
        self._summary = self._summary or summarize(model)
        return self._summary

    def save(self, folder: str | os.PathLike[str], *, format: str = "qjax", dequantize: bool = False) -> None:
        """Writes the model, still packed, and its tokenizer to a folder that `qjax.load` reads.

        The folder must be new, empty or an earlier save, which stays whole until this one is complete.

        Args:
            format: "hf" writes a Hugging Face folder for other programs too, with compressed-tensors' layers.
            dequantize: Writes floats of the model's dtype in place of packed weights.
        """
        path, drafter = saving.destination(folder, format), self.engine.runner.programs.drafter
        head = drafter if isinstance(drafter, Mtp) else None
        saving.save(path, self.model, self._tokenizer, self._defaults, format, dequantize, head)

    def close(self) -> None:
        """Lets go of the weights and the cache."""
        self.engine.close()
        self._adapters.clear()
        self._summary = None

    def __repr__(self) -> str:
        if self.engine.is_closed:
            return "LLM(closed)"
        model, capacity = self.model, self.engine.capacity
        config, sources = model.config, collections.Counter[str]()
        for origin in model.origins:
            sources[origin.source] += origin.nbytes
        facts = {
            "model_type": config.model_type,
            "weights": f"{format_bytes(sources.total())} of {', '.join(name for name, _ in sources.most_common())}",
            "dtype": model.dtype.name,
            **({"device": str(model.device)} if model.mesh is None else {"mesh": dict(model.mesh.shape)}),
            "max_model_len": capacity.max_model_len,
            "max_num_seqs": capacity.max_num_seqs,
            **({"adapted_layers": count} if (count := len(adapters_of(model))) else {}),
            **({"adapters": self.adapters} if self.adapters else {}),
        }
        name = [] if config.name_or_path is None else [repr(config.name_or_path)]
        return f"LLM({', '.join([*name, *(f'{key}={value!r}' for key, value in facts.items())])})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _renew_summary(self) -> None:
        """Across processes, scales are gathered while all are here, since only one may ask for them later."""
        self._summary = summarize(self.model) if spans_processes(self.model.mesh) else None

    @property
    def _bos_token_id(self) -> int | None:
        return None if self._tokenizer is None else self._tokenizer.bos_token_id

    def _text_to_score(self, prompt: Any, name: str) -> list[int]:
        token_ids = self._builder.encode(prompt, name, must_fit=False)
        if len(token_ids) < 2:
            raise ValueError(f"{name.capitalize()} has one token, and nothing predicts the first. Give it two or more.")
        return token_ids

    def _complete(self, batch: Sequence[Any], n: int | None, options: GenerateOptions) -> list[Any]:
        each = checks.optional_integer("n", n, minimum=1) or 1
        requests = self._builder.build(batch, each, options, takes_lists=True)
        with progress_bar("Generating", len(requests), self._progress if len(batch) > 1 else False) as advance:
            completions = self.engine.complete(requests, on_finished=advance)
        if batch and isinstance(batch[0], ChatPrompt):
            completions = [parse_reply(batch[index // each], out) for index, out in enumerate(completions)]
        if n is None:
            return completions
        return [completions[start : start + each] for start in range(0, len(completions), each)]


def _linear_shapes(model: Decoder) -> dict[str, tuple[int, int]]:
    return {path: module.shapes[index][1] for path, module, index in model.projections()}


def _is_batch(value: Any) -> bool:
    """An empty list is no prompts, and not an empty prompt."""
    return prompts.is_batch(value) or (checks.is_list(value) and not value)


def _parsed(pieces: Iterator[Piece], parser: ReplyParser) -> Iterator[Piece]:
    with contextlib.closing(cast(Generator[Piece, None, None], pieces)):
        yield from map(parser.parse, pieces)
