"""How each family writes reasoning and tool calls. Detection, parsing and grammars all work from these tables.

A layout is the text as a template writes it, with NAME, ID, INDEX, ARGUMENTS, KEY and VALUE where those go. A grammar
holds the model to it exactly. A parser takes any white space between its atoms.
"""

import functools
import re
from typing import Literal, NamedTuple

# "open" if a prompt ends inside a thought, and "possible" if the model may start with one.
Reasoning = Literal["open", "possible", "none"]

_MARKER = re.compile(r"<\w+=|<[^<>\s]+>|\[/?[A-Z_]+\]|[a-z]+\[")
_ATOM = re.compile(rf'{_MARKER.pattern}|"\w+"|[:,] |NAME|ARGUMENTS|[a-z]+|\w+|.', re.DOTALL)
NOT_IN_NAMES = r"""\s<>\[\](){}"'=,;"""


@functools.lru_cache(maxsize=1024)
def atoms(layout: str) -> tuple[str, ...]:
    """Markers, words and single signs. A vocabulary may have a token of its own for a marker."""
    return tuple(_ATOM.findall(layout))


def markers(*layouts: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_MARKER.findall(" ".join(layouts))))


class Thought(NamedTuple):
    """How reasoning is set apart.

    Attributes:
        own: The control tokens that an assistant's message may spell, since templates look for them there.
        field: Where the template looks for a message's reasoning. With "content", it goes before the answer.
        repeats: Whether there may be several thoughts, and not only at the start.
        gap: What follows a thought, if that is not white space.
        headers: Layouts that only lead from one part of a reply to the next. The first starts the answer.
    """

    opening: str
    closing: str
    own: tuple[str, ...] = ()
    field: str = "reasoning_content"
    repeats: bool = False
    gap: str = ""
    headers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return markers(self.opening, self.closing, *self.headers)


class Notation(NamedTuple):
    """How a call's arguments are written.

    Attributes:
        quote: Around a string. `"` is JSON's, with its escapes. No other has escapes.
        ends: What can follow a value. Given these, a string needs no quotes, and the tool's schema tells it apart.
        nests: Whether values are in this notation too, with their keys sorted. Otherwise they are JSON.
        needs_separator: False where a template forgets it.
    """

    opening: str
    entry: str
    separator: str
    closing: str
    quote: str = '"'
    ends: tuple[str, ...] = ()
    nests: bool = False
    needs_separator: bool = True


JSON = Notation("{", '"KEY": VALUE', ", ", "}")


class Form(NamedTuple):
    """One way to write calls: `opening`, each `call` with a `separator` between, and `closing`.

    A `call` with its name in quotes is a JSON object, whose keys may come in any order.

    Attributes:
        separator: None if the reply ends with its first call.
        place: "start" if no text can come before it, and "whole" if none can follow either.
    """

    call: str
    separator: str | None = ""
    opening: str = ""
    closing: str = ""
    notation: Notation = JSON
    place: Literal["any", "start", "whole"] = "any"

    @property
    def trigger(self) -> str:
        return atoms((self.opening + self.call).lstrip())[0]

    @property
    def markers(self) -> tuple[str, ...]:
        notation = self.notation
        return markers(self.opening, self.call, self.closing, notation.entry, notation.closing, notation.quote)

    @property
    def is_object(self) -> bool:
        return '"NAME"' in self.call

    def written(self, name: str, call_id: str, key: str, value: str) -> str:
        """A call with one argument."""
        notation = self.notation
        layout = self.call.replace("ARGUMENTS", notation.opening + notation.entry + notation.closing)
        parts = {"NAME": name, "ID": call_id, "INDEX": "0", "KEY": key, "VALUE": value}
        return re.sub(
            "NAME|(?<!_)ID|INDEX|KEY|VALUE", lambda found: parts[found[0]], self.opening + layout + self.closing
        )


class Ids(NamedTuple):
    """A call in a reply gets the id `new`. In the history, one that does not match `pattern` becomes `adapted`."""

    new: str = "call_{digest:.24}"
    pattern: str | None = None
    adapted: str = ""


class Calls(NamedTuple):
    """A family's way to call tools.

    Attributes:
        forms: What a grammar allows. The family's templates write the first, or ask for it.
        also_read: What its models write at times.
        end: The token that ends a reply with calls, if that is not the usual one.
        leaves_out_tools: Whether its templates may leave it to the system message to list the tools.
    """

    forms: tuple[Form, ...]
    also_read: tuple[Form, ...] = ()
    ids: Ids = Ids()
    end: str | None = None
    leaves_out_tools: bool = False

    @property
    def read(self) -> tuple[Form, ...]:
        return self.forms + self.also_read

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(marker for form in self.read for marker in form.markers)


_CONTENT_TYPES = (" <|constrain|>json", " json", " code", "")

THOUGHTS = {
    "harmony": Thought(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        field="thinking",
        repeats=True,
        gap="<|start|>assistant",
        headers=(
            *(
                f"<|channel|>{name}{kind}<|message|>"
                for name in ("final", "commentary")
                for kind in _CONTENT_TYPES[::-1]
            ),
            *("<|start|>assistant", "<|end|>", "<|call|>", "<|return|>"),
        ),
    ),
    "gemma4": Thought("<|channel>thought", "<channel|>", own=("<|channel>", "<channel|>"), repeats=True),
    "mistral": Thought("[THINK]", "[/THINK]", own=("[THINK]", "[/THINK]"), field="content"),
    "think": Thought("<think>", "</think>", own=("<think>", "</think>", "<tool_call>", "</tool_call>")),
}

_PYTHON = Notation("(", "KEY=VALUE", ", ", ")", ends=(", NAME=", ")]", "), NAME(", "NAME="), needs_separator=False)
_GEMMA = Notation("{", "KEY:VALUE", ",", "}", quote='<|"|>', nests=True)
_QWEN_ENDS = ("</parameter><parameter=", "</parameter></function>", "</function></tool_call>")
_QWEN = Notation("", "<parameter=KEY>\nVALUE\n</parameter>\n", "", "</function>", quote="", ends=_QWEN_ENDS)

_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_HERMES = Form(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n")
_LLAMA = Form('{"name": "NAME", "parameters": ARGUMENTS}', "; ", place="whole")
_PYTHON_TAG = _LLAMA._replace(opening="<|python_tag|>", place="any")
_BUILT_IN = Form("<|python_tag|>NAME.callARGUMENTS", None, notation=_PYTHON)
_PYTHONIC = Form("NAMEARGUMENTS", ", ", "[", "]", _PYTHON, place="start")
_MISTRAL = (
    Form("[TOOL_CALLS]NAME[ARGS]ARGUMENTS"),
    Form("[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGUMENTS"),
    *(Form(_OBJECT[:-1] + ', "id": "ID"}', ", ", f"[TOOL_CALLS]{space}[", "]") for space in ("", " ")),
)
_HARMONY = [
    (
        Form(f"<|channel|>{channel} to=functions.NAME{kind}<|message|>ARGUMENTS", None),
        Form(f" to=functions.NAME<|channel|>{channel}{kind}<|message|>ARGUMENTS", None, place="start"),
    )
    for channel in ("commentary", "analysis")
    for kind in _CONTENT_TYPES
]


def _glm(gap: str) -> Calls:
    entry = f"<arg_key>KEY</arg_key>{gap}<arg_value>VALUE</arg_value>{gap}"
    notation = Notation(
        "", entry, "", "</tool_call>", quote="", ends=("</arg_value><arg_key>", "</arg_value></tool_call>")
    )
    return Calls((Form(f"<tool_call>NAME{gap}ARGUMENTS", gap, notation=notation),), end="<|observation|>")


def _mistral(form: Form) -> Calls:
    return Calls((form,), _MISTRAL, Ids("{digest:.9}", "[0-9A-Za-z]{9}", "{digest:.9}"))


def _deepseek(call: str, separator: str) -> Calls:
    def tool(*words: str) -> str:
        return "<\uff5c" + "\u2581".join(("tool", *words)) + "\uff5c>"  # with full-width bars

    call = tool("call", "begin") + call.replace("|", tool("sep")) + tool("call", "end")
    return Calls((Form(call, separator, tool("calls", "begin"), tool("calls", "end")),), leaves_out_tools=True)


# Of those that fit a template equally well, the first is taken.
CALLS = {
    "hermes": Calls((_HERMES,), (_LLAMA, _PYTHON_TAG, _BUILT_IN)),
    "qwen_xml": Calls(
        (Form("<tool_call>\n<function=NAME>\nARGUMENTS\n</tool_call>", "\n", notation=_QWEN),),
        (Form("<function=NAME>ARGUMENTS</tool_call>", notation=_QWEN), _HERMES),
    ),
    "glm4.5": _glm("\n"),
    "glm4.7": _glm(""),
    "gemma4": Calls((Form("<|tool_call>call:NAMEARGUMENTS<tool_call|>", notation=_GEMMA),), end="<|tool_response>"),
    "harmony": Calls((_HARMONY[1][1], _HARMONY[0][0]), sum(_HARMONY, ()), end="<|call|>"),
    "mistral": _mistral(_MISTRAL[0]),
    "mistral_ids": _mistral(_MISTRAL[1]),
    "mistral_list": _mistral(_MISTRAL[2]),
    "mistral_spaced_list": _mistral(_MISTRAL[3]),
    "deepseek_v3": _deepseek("function|NAME\n```json\nARGUMENTS\n```", "\n"),
    "deepseek_v3.1": _deepseek("NAME|ARGUMENTS", ""),
    "kimi_k2": Calls(
        (
            Form(
                "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
                opening="<|tool_calls_section_begin|>",
                closing="<|tool_calls_section_end|>",
            ),
        ),
        ids=Ids(pattern=r"functions\..+:[0-9]+", adapted="functions.{name}:{index}"),
    ),
    "phi4_mini": Calls((Form(_OBJECT, ", ", "functools[", "]"),), (_LLAMA._replace(separator=","),)),
    "llama3": Calls((_LLAMA, _PYTHON_TAG), (_BUILT_IN, _HERMES), end="<|eom_id|>"),
    "pythonic": Calls((_PYTHONIC,), (_PYTHONIC._replace(opening="<|python_tag|>[", place="any"),)),
}
