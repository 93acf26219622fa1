"""Tries schemas and patterns in a process of their own, and takes out of loose schemas what cannot be enforced.

A few kilobytes of schema can make llguidance overflow its stack, or work for hours, in more ways than limits on their
shape can foresee. So it sees each schema here first. This module is that process, and imports little, to start quickly.
"""

import contextlib
import functools
import json
import os
import pathlib
import re
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from qjax.sampling.argument_rules import write_arguments
from qjax.sampling.lark import Whole, json_rule, literal
from qjax.sampling.schema_shape import (
    MAX_PATTERN_LENGTH,
    Node,
    SchemaGraph,
    named,
    patterns_of,
    refuse_depth,
    refuse_required_repeats,
)
from qjax.text.conventions import JSON, Notation
from qjax.text.schema_types import listed

# For all the schemas of a request.
MAX_SCHEMAS = 512
MAX_LENGTH = 2**20
MAX_SECONDS = 3
MAX_BYTES = 2**30

# Rows of the parser have no limit of their own, which would end a completion half way. The limits above bound them.
_WORK = {
    "max_items_in_row": 2**30,
    "step_max_items": 200_000,
    "initial_lexer_fuel": 4_000_000,
    "step_lexer_fuel": 500_000,
    "max_grammar_size": 150_000,
}
# With this, a step does not first write out all the text that the grammar forces, which can be gigabytes.
NO_FORCING = '%llguidance {"no_forcing": true}\n'

# The keywords that llguidance has for some values only, by the type that they apply to.
_PARTLY_KNOWN = {
    "string": ("minLength", "maxLength", "format", "pattern"),
    "number": ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"),
}


def rules_for(
    schemas: Sequence[tuple[str, Mapping[str, Any] | str | list[str], bool, Notation]], whole: Whole
) -> list[str]:
    """A rule of Lark for each `grammar.Schema`. Errors give its name."""
    if len(schemas) > MAX_SCHEMAS:
        raise ValueError(f"At most {MAX_SCHEMAS} schemas can be enforced at once, and these tools have {len(schemas)}.")
    lines = []
    for name, schema, is_strict, notation in schemas:
        try:
            value = dict(schema) if isinstance(schema, Mapping) else schema
            lines.append(json.dumps([value, is_strict, notation], allow_nan=False, separators=(",", ":")))
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{name} cannot be enforced: {error}.") from None
    if (length := sum(map(len, lines))) > MAX_LENGTH:
        raise ValueError(
            f"The schemas cannot be enforced: they have {length} characters, and the limit is {MAX_LENGTH}."
        )
    answers = _ask("\n".join([json.dumps(whole), *lines]))
    if answers and "error" in answers[-1]:
        raise ValueError(f"{schemas[len(answers) - 1][0]} cannot be enforced: {answers[-1]['error']}.")
    if len(answers) < len(schemas):
        raise ValueError(
            f"{schemas[len(answers)][0]} cannot be enforced: it is too complex. Compiling a request's schemas may take "
            f"{MAX_SECONDS} s of a processor, {MAX_BYTES >> 30} GiB and an ordinary stack."
        )
    return [answer["rule"] for answer in answers]


def started_matcher(vocabulary: LLTokenizer, lark: str, **work: int) -> LLMatcher:
    limits = LLParserLimits(**_WORK | work, verbose_errors=False)  # type: ignore[arg-type]
    matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    if matcher.is_error():
        raise ValueError(reason(matcher.get_error()))
    return matcher


def reason(message: str) -> str:
    """llguidance's message without its quotation of the grammar, or its advice on options that qjax lacks."""
    message = re.split(r"\n +\d+ \| |\. Enable '|<non-verbose/>", message)[0]
    message = message.replace("NoExtensionBias", "no token can satisfy it")
    return " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message).split())[:400]


@functools.lru_cache(maxsize=32)
def _ask(lines: str) -> list[dict[str, str]]:
    """The trial's answer to each line, as far as it got."""
    path = [*map(str, sys.path), str(pathlib.Path(__file__).parents[2])]
    command, environment = [sys.executable, "-PSm", __name__], os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    trial = subprocess.run(command, input=lines, env=environment, capture_output=True, text=True, timeout=60)
    started, *answers = trial.stdout.split("\n")
    if not started:
        raise RuntimeError(f"The process that tries schemas did not start: {trial.stderr[-400:]}")
    return [json.loads(answer) for answer in answers[:-1]]


def _main() -> None:
    with contextlib.suppress(ImportError, ValueError):  # Not every system has each limit.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    threading.stack_size(4 * 2**20)  # less than the thread that compiles the schema next will have
    print("started", flush=True)
    threading.Thread(target=_answer, args=sys.stdin.read().split("\n")).start()


def _answer(whole: str, *lines: str) -> None:
    try:
        for index, (schema, is_strict, notation) in enumerate(map(json.loads, lines)):
            rule = _rule(schema, is_strict)
            if notation[1] != JSON.entry:
                rule = _in_notation(schema, is_strict, Notation(*notation), json.loads(whole), index)
            print(json.dumps({"rule": rule}), flush=True)
    except ValueError as error:
        print(json.dumps({"error": str(error)}), flush=True)


def _rule(schema: Node | str | list[str], is_strict: bool) -> str:
    if isinstance(schema, list):
        return _checked(f"/{'|'.join(map(literal, schema))}/", is_strict=True)
    if isinstance(schema, str):
        if len(schema) > MAX_PATTERN_LENGTH:
            raise ValueError(f"it has {len(schema)} characters, and the limit is {MAX_PATTERN_LENGTH}")
        if schema.replace("\\\\", "").endswith("\\"):  # which llguidance would read as a backslash
            raise ValueError("it ends in half an escape")
        refuse_required_repeats(schema)
        rule = _checked(f"/{regex_to_lark(schema, 'dw')}/" if schema else '""', is_strict=True)
        _refuse_slow(schema, rule)
        return rule
    refuse_depth(schema)
    graph = SchemaGraph(schema)
    graph.refuse_excess()
    graph.refuse_endless()
    for node in graph.nodes:
        # A grammar cannot keep a free key from being repeated.
        least = node.get("minProperties")
        if isinstance(least, int | float) and least > max(1, len(listed(node, "required"))):
            if is_strict:
                raise ValueError('"minProperties" above 1 needs as many "required" properties')
            del node["minProperties"]
    try:
        return _tried(schema, is_strict)
    except ValueError:
        if is_strict:
            raise
    for node in graph.nodes:
        _loosen(node)
    return _tried(schema, is_strict)


def _in_notation(schema: Node, is_strict: bool, notation: Notation, whole: Whole, index: int) -> str:
    """For a schema that has passed as JSON. Here markers are tried as text, since there is no vocabulary."""
    write = functools.partial(write_arguments, schema, is_strict, notation, f"value_{index}")
    try:
        _checked(write({}), is_strict)
    except ValueError:
        if is_strict:
            raise
        for node in SchemaGraph(schema).nodes:
            node.pop("pattern", None)
        _checked(write({}), is_strict)
    return write(whole)


def _tried(schema: Node, is_strict: bool) -> str:
    for node in SchemaGraph(schema).nodes:
        for pattern in patterns_of(node):
            refuse_required_repeats(pattern)
            if len(pattern) > 100 or re.search(r"\)[{*+]", pattern):
                lengths = {key: node[key] for key in ("minLength", "maxLength") if key in node}
                _refuse_slow(pattern, "%json " + json.dumps({"type": "string", "pattern": pattern, **lengths}))
    return _checked(json_rule(schema, is_strict), is_strict)


def _checked(rule: str, is_strict: bool) -> str:
    matcher = started_matcher(_bytes(), f"{NO_FORCING}start: {rule}")
    # A warning means that a part of the schema would be ignored. Some errors show only in the first mask.
    problems = matcher.get_grammar_warnings() if is_strict else []
    matcher.compute_bitmask()
    if matcher.is_error() or problems:
        raise ValueError(reason(matcher.get_error() or problems[0]))
    return rule


@functools.cache
def _refuse_slow(pattern: str, rule: str) -> None:
    """Follows a pattern some way, a byte at a time, as a completion may have to."""
    matcher = started_matcher(_bytes(), f"{NO_FORCING}start: {rule}", step_lexer_fuel=80_000)
    for step in range(200):
        allowed = matcher.compute_logit_bias()
        if matcher.is_error():
            raise ValueError(f"the pattern {pattern[:100]!r} is too complex")
        closing = ord('"') if step and rule.startswith("%json") else None
        if not (onward := [byte for byte in range(128) if allowed[byte] and byte != closing]):
            return
        matcher.consume_token(onward[step * 37 % len(onward)])


@functools.cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def _loosen(node: Node) -> None:
    """llguidance itself leaves out the keywords that it lacks. This leaves out the values that it cannot take."""
    for kind, keywords in _PARTLY_KNOWN.items():
        kept = {"type": "integer" if kind == "number" and "integer" in listed(node, "type") else kind}
        for keyword in filter(node.__contains__, keywords):
            if _compiles(json.dumps(kept | {keyword: node[keyword]})):
                kept[keyword] = node[keyword]
            else:
                del node[keyword]
    patterns = dict.fromkeys(named(node, "patternProperties"), True)
    if patterns and not _compiles(json.dumps({"type": "object", "patternProperties": patterns})):
        del node["patternProperties"]
        node.pop("additionalProperties", None)  # It would now apply to their keys.


@functools.cache
def _compiles(schema: str) -> bool:
    try:
        _tried(json.loads(schema), is_strict=True)
    except ValueError as error:
        return "Unsatisfiable" in str(error)  # That is a mistake in the schema, and not a limit of ours.
    return True


if __name__ == "__main__":
    _main()
