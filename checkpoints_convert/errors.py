"""What goes wrong with a checkpoint."""


class CheckpointError(Exception):
    """The checkpoint is missing, damaged or inconsistent."""


class UnsupportedError(CheckpointError):
    """The checkpoint is sound, but qjax cannot run it."""
