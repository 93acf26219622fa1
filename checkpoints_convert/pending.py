"""What the readers understand but the decoder does not run yet."""

import dataclasses

from checkpoints_convert.errors import UnsupportedError
from checkpoints_convert.model_config import ModelConfig


def refuse_pending(config: ModelConfig) -> None:
    names = [field.name for field in dataclasses.fields(config)]
    changed = [
        field.name
        for field in dataclasses.fields(config)[names.index("position_offset") + 1 :]
        if getattr(config, field.name) != field.default
    ]
    if config.rope_frequencies is not None and 2 * len(config.rope_frequencies) != config.head_dim:
        changed.append("partial_rotary_factor")
    if changed:
        raise UnsupportedError(f"this {config.model_type} model needs {', '.join(changed)}, which qjax cannot run yet")
