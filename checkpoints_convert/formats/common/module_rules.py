"""Configs that give some modules settings of their own."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.formats.common.weight_format import Converted, Fp8Cache, Matrix, WeightFormat

Reader = Callable[[Settings], WeightFormat]
# A mixture of experts may list thousands of these. They are looked up, never tried in turn.
WHOLE_PATH = re.compile(r"model\.[\w.]+_proj")


@dataclasses.dataclass(frozen=True)
class ByModule:
    """A module gets the format that is under its path, or else that of the first rule to match, or the default."""

    default: WeightFormat
    rules: Sequence[tuple[Callable[[str], object], WeightFormat]]
    by_path: Mapping[str, WeightFormat] = dataclasses.field(default_factory=dict)

    @property
    def fp8_cache(self) -> Fp8Cache:
        return self.default.fp8_cache

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        paths = (matrix.path, *matrix.other_paths)
        named = (self.by_path[path] for path in paths if path in self.by_path)
        matched = (own for matches, own in self.rules if any(map(matches, paths)))
        return (next(named, None) or next(matched, self.default)).convert(pool, matrix)


def with_dynamic_rules(settings: Settings, read: Reader) -> ByModule:
    """GPTQModel's `dynamic`. Its rules with "-:" leave modules as floats, which their tensors show."""
    default, rules = read(settings), settings.section("dynamic")
    formats = {rule: read(rules.section(rule).over(settings.values)) for rule in rules.values if rule[:2] != "-:"}
    matchers = {rule: _pattern(settings, "dynamic", rule.removeprefix("+:")).match for rule in formats}
    return ByModule(default, [(matchers[rule], own) for rule, own in formats.items()])


def with_extra_config(settings: Settings, read: Reader) -> ByModule:
    """auto-round's `extra_config`, whose keys are paths, or patterns for any part of one."""
    default, entries = read(settings), settings.section("extra_config")
    formats = {name: read(entries.section(name).filled_from(settings)) for name in entries.values}
    patterns = [name for name in formats if not WHOLE_PATH.fullmatch(name)]
    return ByModule(
        default, [(_pattern(settings, "extra_config", name).search, formats[name]) for name in patterns], formats
    )


def _pattern(settings: Settings, key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise settings.invalid(key, f"keyed by valid patterns ({error})") from error
