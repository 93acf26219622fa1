"""An OpenAI-style server as the reference.

llama.cpp does not score a prompt. So each position is a request for one token after the ids up to there, which
every server takes, and which costs little where prefixes are cached.
"""

import collections
import contextlib
import functools
import http.client
import json
import urllib.parse
from collections.abc import Iterator
from typing import Any

import numpy as np

from qjax import checks
from qjax.evaluation.checking.reference import NUM_TOP, CannotTellError, Probe
from qjax.llm import LLM
from qjax.text.detokenizing import Detokenizer

_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_SECONDS, _MOST_BYTES = 600, 2**24


class Server:
    """Follows no redirect and uses no proxy, so that its key goes only to the address that was given."""

    def __init__(self, url: str, api_key: str | None, model: str | None) -> None:
        self._url = urllib.parse.urlsplit(url)
        if self._url.scheme not in _CONNECTIONS or not self._url.hostname:
            raise checks.refusal("against", "'transformers' or a URL such as 'http://localhost:8000'", url)
        if self._url.username is not None or self._url.query:
            raise ValueError("against must be a URL with no user and no query. Give a key as api_key.")
        if not (api_key or "").isprintable():
            raise ValueError("api_key has a character that does not print, such as a newline.")
        self.name = f"the server at {self._url.netloc}"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        with self.reading("models") as answer:
            listed = {each["id"]: each for each in answer["data"]}
            model = answer["data"][0]["id"] if model is None else model
        if model not in listed:
            raise checks.refusal("served_model_name", f"one of {list(listed)}", model)
        self.model = listed[model]

    @contextlib.contextmanager
    def reading(self, route: str, body: dict[str, Any] | None = None) -> Iterator[Any]:
        """The answer, for a block that takes it apart."""
        path = f"{self._url.path.rstrip('/').removesuffix('/v1')}/v1/{route}"
        connection = _CONNECTIONS[self._url.scheme](self._url.hostname or "", self._url.port, timeout=_SECONDS)
        try:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), self._headers)
            response = connection.getresponse()
            text = response.read(_MOST_BYTES).decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise CannotTellError(f"{self.name} does not answer: {error}") from error
        finally:
            connection.close()
        if response.status != http.HTTPStatus.OK:
            raise CannotTellError(f"{self.name} answers {path} with status {response.status}: {text!r:.300}")
        try:
            yield json.loads(text)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise CannotTellError(f"{self.name} does not answer {path} as OpenAI's API does: {text!r:.200}") from error


class ServerReference:
    def __init__(self, server: Server, dtype: str | None, llm: LLM) -> None:
        self._server, self._tokenizer, self._config = server, llm.tokenizer, llm.model.config
        self.name, owner = server.name, server.model.get("owned_by")
        self.context = server.model.get("max_model_len") or (server.model.get("meta") or {}).get("n_ctx")
        is_packed = any(layer.weights for layer in llm.summary().layers.values())
        self.rounding = dtype or ("8-bit blocks" if owner == "llamacpp" and is_packed else "bfloat16")
        self._fields = {"model": server.model["id"], "max_tokens": 1, "temperature": 0, "logprobs": NUM_TOP}
        if owner == "vllm":
            self._fields["return_tokens_as_token_ids"] = True
        elif owner == "llamacpp":  # It fails on a token that is part of a character. Its figures are from before this.
            self._fields["logit_bias"] = {str(llm.tokenizer.encode("a", add_special_tokens=False)[-1]): 100}

    def likeliest(self, probe: Probe) -> list[dict[int, float]]:
        return [self._after(probe.token_ids[: position + 1]) for position in probe.positions]

    def layers(self, probe: Probe) -> list[np.ndarray]:
        return []

    def token_difference(self, prompt: str | list[dict[str, str]], token_ids: list[int]) -> str | None:
        """The API tells only the count. Chats are left out, since a server may have a template of its own."""
        if not isinstance(prompt, str):
            return None
        with self._server.reading("completions", self._fields | {"prompt": prompt}) as answer:
            count = answer["usage"]["prompt_tokens"]
        return None if count == len(token_ids) else f"qjax has {len(token_ids)} tokens and {self.name} has {count}"

    def known_fault(self) -> str | None:
        is_known = self._server.model.get("owned_by") == "llamacpp" and self._config.model_type == "gpt_oss"
        return "llama.cpp rounds the range of YaRN, which gpt-oss does not" if is_known else None

    def _after(self, token_ids: list[int]) -> dict[int, float]:
        with self._server.reading("completions", self._fields | {"prompt": token_ids}) as answer:
            listed = answer["choices"][0].get("logprobs") or {}
            if steps := listed.get("content"):  # llama.cpp's form
                top = {each["id"]: each["logprob"] for each in steps[0]["top_logprobs"]}
            else:
                named = (listed.get("top_logprobs") or [{}])[0]
                top = {self._id_of(name): value for name, value in named.items()}
            known = [(float(value), i) for i, value in top.items() if i is not None and value is not None]
            return {int(i): value for value, i in sorted(known, reverse=True)[:NUM_TOP]}

    def _id_of(self, name: str) -> int | None:
        number = name.removeprefix("token_id:")
        return int(number) if number != name and number.isdecimal() else self._ids.get(name)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        """By their text, for the tokens that share it with no other."""
        spell, found = Detokenizer(self._tokenizer), collections.defaultdict(list)
        for token_id in range(min(self._config.vocab_size, len(self._tokenizer))):
            found[spell([token_id], starts_text=False)].append(token_id)
        return {name: ids[0] for name, ids in found.items() if len(ids) == 1 and name and "\ufffd" not in name}
