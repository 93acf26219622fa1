import os
import re
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("cards", "extra"),
    [
        ("580.65.06, 9.0", ",cuda"),
        ("570.133.20, 9.0", ",cuda12"),
        ("580.65.06, 7.0\n580.65.06, 8.6", ",cuda12"),
        ("No devices were found", ""),
    ],
)
def test_the_cuda_extra_suits_the_driver_and_the_cards(tmp_path, cards, extra):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{cards}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    makefile = (Path(__file__).parents[1] / "Makefile").read_text()
    command = re.search(r"^CUDA := \$\(shell (.*?)\)$", makefile, re.MULTILINE | re.DOTALL)[1].replace("$$", "$")
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    assert subprocess.check_output(command, shell=True, env={"PATH": path}, text=True).strip() == extra
