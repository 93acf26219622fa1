"""vLLM's two routes that load and unload adapters while the server runs. They read from one folder only."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from checkpoints_convert import CheckpointError
from qjax import checks
from qjax.llm import LLM
from qjax.server import fields, limits
from qjax.server.errors import ApiError
from qjax.server.fields import Ignore


class AdapterLoader:
    def __init__(self, llm: LLM, model_name: str, folder: Path) -> None:
        self._llm = llm
        self._model_name = model_name
        self._folder = folder
        self._lock = threading.Lock()

    def load(self, body: Mapping[str, Any], ignore: Ignore) -> str:
        given = fields.take(body, ("lora_name", "lora_path", "load_inplace"), ignore)
        name, path = self._read_name(given), self._read_path(given.get("lora_path"))
        replaces = checks.flag("load_inplace", given.get("load_inplace", False))
        with self._lock:
            if name in self._llm.adapters and not replaces:
                raise ValueError(f"lora_name has already been loaded: {name!r}. Set load_inplace to replace it.")
            try:
                self._llm.add_adapter(name, path)
            except (CheckpointError, OSError) as error:
                raise ValueError(f"lora_path has no adapter that this model can use: {error}") from None
        return f"Success: LoRA adapter '{name}' added successfully."

    def unload(self, body: Mapping[str, Any], ignore: Ignore) -> str:
        name = self._read_name(fields.take(body, ("lora_name", "lora_int_id"), ignore))
        with self._lock:
            if name not in self._llm.adapters:
                raise ApiError(404, f"There is no adapter {name!r} here.", param="lora_name", code="model_not_found")
            self._llm.remove_adapter(name)
        return f"Success: LoRA adapter '{name}' removed successfully."

    def _read_name(self, given: Mapping[str, Any]) -> str:
        name = given.get("lora_name")
        if not (isinstance(name, str) and 0 < len(name) <= limits.MAX_ADAPTER_NAME_LENGTH and name.isprintable()):
            raise checks.refusal("lora_name", f"1 to {limits.MAX_ADAPTER_NAME_LENGTH} printable characters", name)
        if name == self._model_name:
            raise checks.refusal("lora_name", "other than the name of the model itself", name)
        return name

    def _read_path(self, given: Any) -> Path:
        """One error for a path that is missing and for one outside, so that it tells nothing of other folders."""
        if isinstance(given, str) and given.isprintable() and 0 < len(given) <= limits.MAX_PATH_LENGTH:
            root, path = os.path.realpath(self._folder), Path(os.path.realpath(self._folder / given))
            if path.is_relative_to(root) and os.path.isdir(path):
                files = (Path(os.path.realpath(file)) for file in path.glob("adapter_*"))  # which may be links
                if all(file.is_relative_to(root) for file in files):
                    return path  # As a `Path`, it is never taken for a Hub id.
        raise checks.refusal("lora_path", "a folder within this server's --lora-folder, with no link out of it", given)
