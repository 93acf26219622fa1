"""The routes that need only the tokenizer: vLLM's two, and Anthropic's count."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from qjax import checks
from qjax.server import fields, limits
from qjax.server.apis import messages
from qjax.server.fields import Ignore
from qjax.server.parameters import CHAT, TEXT, read_parameters
from qjax.server.planning import Planner
from qjax.text import prompts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def count_tokens(planner: Planner, body: Mapping[str, Any], ignore: Ignore) -> dict[str, Any]:
    return {"input_tokens": len(planner.render(messages.read(body, ignore)[0]).token_ids)}


def tokenize(planner: Planner, body: Mapping[str, Any], ignore: Ignore) -> dict[str, Any]:
    tokenizer, context = _tokenizer(planner), planner.builder.max_model_len
    is_chat = body.get("messages") is not None
    given = fields.take(body, {"return_token_strs", *(CHAT if is_chat else TEXT)}, ignore)
    if is_chat:
        tokens = planner.render(read_parameters(given, ignore)).token_ids
    else:
        if not isinstance(text := given.get("prompt"), str):
            raise checks.refusal("prompt", "text, unless there are messages", text)
        prompts.refuse_unfit_text(text, tokenizer, "the prompt", context)
        adds = checks.flag("add_special_tokens", given.get("add_special_tokens", True))
        tokens = tokenizer.encode(text, add_special_tokens=adds, verbose=False)
        tokens = prompts.with_one_bos(tokens, tokenizer) if adds else tokens
    spells = checks.flag("return_token_strs", given.get("return_token_strs", False))
    names = tokenizer.convert_ids_to_tokens(tokens) if spells else None
    return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": names}


def detokenize(planner: Planner, body: Mapping[str, Any], ignore: Ignore) -> dict[str, Any]:
    given = fields.take(body, ("model", "tokens"), ignore).get("tokens")
    if isinstance(given, list) and len(given) > (limit := max(limits.MAX_DETOKENIZED, planner.builder.max_model_len)):
        raise ValueError(f"tokens has {len(given)} entries, and the limit is {limit}.")
    tokens = checks.token_ids("tokens", given, planner.builder.vocab_size)
    return {"prompt": _tokenizer(planner).decode(tokens, clean_up_tokenization_spaces=False)}


def _tokenizer(planner: Planner) -> "PreTrainedTokenizerBase":
    if planner.builder.tokenizer is None:
        raise ValueError("This model has no tokenizer.")
    return planner.builder.tokenizer
