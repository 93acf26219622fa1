"""The file in which the speed table's figures gather over several runs."""

import dataclasses
import json
from pathlib import Path

from filelock import FileLock
from table_rows import THIS_RUN, Peer, Row


@dataclasses.dataclass(frozen=True)
class Result:
    """What was measured for one row.

    Attributes:
        figure: Tokens per second, or for a kernel its speed over its peer's.
        machine: The device, and the versions of what ran on it.
        tiny: Whether this was a trial on the tiny shape, which says nothing of the row.
    """

    figure: float
    machine: str
    tiny: bool = False
    bandwidth_share: float | None = None
    load_peak_bytes: int | None = None
    note: str = ""


Results = dict[str, Result]


def read(file: Path) -> Results:
    if not file.exists():
        return {}
    return {name: Result(**fields) for name, fields in json.loads(file.read_text()).items()}


def merge(file: Path, name: str, result: Result) -> None:
    """Replaces one row, unless a trial would replace a real figure. Several processes may do so at once."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        results = read(file)
        if result.tiny and name in results and not results[name].tiny:
            return
        fields = {row: dataclasses.asdict(each) for row, each in (results | {name: result}).items()}
        draft = Path(f"{file}.new")
        draft.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
        draft.replace(file)


def best_peer(row: Row, results: Results) -> Peer | None:
    peers = [row.peer] if row.peer else []
    if row.rival in results and not results[row.rival].tiny:
        peers.append(Peer(row.rival.partition("/")[0], results[row.rival].figure, THIS_RUN))
    return max(peers, key=lambda peer: peer.figure, default=None)
