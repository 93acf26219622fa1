"""Names single tokens, as reports of log-probabilities must. A token may hold only a part of a character."""

import functools
import re
from typing import TYPE_CHECKING

from qjax.text.detokenizing import Detokenizer, TextStream

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A byte-level vocabulary writes each visible byte as its Latin-1 character, and the others in order from U+0100.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(_INVISIBLE)}


class Speller:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", detokenizer: Detokenizer) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer
        self.spell = functools.cache(self._spell)

    def text_stream(self, *, skip_special_tokens: bool, starts_text: bool) -> TextStream:
        skipped = self._detokenizer.special_ids() if skip_special_tokens else frozenset()
        return TextStream(self._detokenizer, (), skipped=skipped, starts_text=starts_text)

    def _spell(self, token_id: int) -> tuple[str, bytes]:
        r"""The token's name and bytes. Bytes that are not text are named as OpenAI names them: `bytes:\xe2\x80`."""
        text = self._detokenizer([token_id], starts_text=False)
        if "\ufffd" not in text:
            return text, text.encode()
        entry = str(self._tokenizer.convert_ids_to_tokens(token_id))
        if re.fullmatch("<0x[0-9A-F]{2}>", entry):
            raw = bytes.fromhex(entry[3:5])
        else:
            raw = bytes(map(_BYTE_OF.__getitem__, entry)) if _BYTE_OF.keys() >= set(entry) else text.encode()
        return text if raw == text.encode() else "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), raw
