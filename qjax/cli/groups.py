"""Lets a command take a dataclass of flags as one parameter, which typer cannot do."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, get_args, get_origin


@dataclasses.dataclass(frozen=True, kw_only=True)
class Group:
    """A flag that is left out is None and is not passed on, so each default lives in the library alone."""

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Some:
    """As in `Annotated[Load, Some(without=["tokenizer"])]`: the flags of a group that a command takes."""

    only: Collection[str] | None = None
    without: Collection[str] = ()
    suffix: str = ""

    def flags(self, group: type[Group]) -> dict[str, inspect.Parameter]:
        return {
            name: parameter.replace(name=name + self.suffix)
            for name, parameter in inspect.signature(group).parameters.items()
            if name not in self.without and (self.only is None or name in self.only)
        }


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer must see it, with each group's flags in the group's place."""
    parameters: list[inspect.Parameter] = []
    groups = []
    for name, parameter in inspect.signature(command).parameters.items():
        annotation = parameter.annotation
        kind, some = get_args(annotation) if get_origin(annotation) is Annotated else (annotation, Some())
        if isinstance(some, Some) and Group in getattr(kind, "__mro__", ()):
            groups.append((name, kind, flags := some.flags(kind)))
            parameters += flags.values()
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, kind, flags in groups:
            values[name] = kind(**{field: values.pop(flag.name) for field, flag in flags.items()})
        command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
