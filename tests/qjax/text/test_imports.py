import re
from pathlib import Path

import pytest

import qjax


@pytest.mark.parametrize(
    ("files", "allowed"),
    [
        ("checks.py", set()),
        ("text/*.py", {"checks", "text"}),
        ("sampling/*.py", {"checks", "text", "sampling"}),
    ],
)
def test_imports_run_one_way(files, allowed):
    source = "".join(path.read_text() for path in Path(qjax.__file__).parent.glob(files))
    assert source and {*re.findall(r"(?:from|import) qjax(?:\.| import )(\w+)", source)} <= allowed
