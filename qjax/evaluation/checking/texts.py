"""What both sides are given to read."""

import itertools
import random
from collections.abc import Iterator

SHORT_TEXTS = (
    "The river rises in the hills, runs east through two lakes, and reaches the sea at a small town with a harbour.",
    "def mean(values):\n    if not values:\n        return 0.0\n    return sum(values) / len(values)\n",
    "Le café coûte 3,50 € à Paris. In München kostet er 4,20 €, and 1234 + 567 = 1801.",
)
CHAT = ({"role": "user", "content": "Name three rivers."},)

_SHIPS = ("Heron", "Morning Star", "Petrel", "Northern Light", "Albatross", "Good Hope", "Kestrel", "Silver Wave")
_PORTS = ("Lisbon", "Oslo", "Mombasa", "Osaka", "Halifax", "Sydney", "Chennai", "Genoa", "Lima", "Riga", "Dakar")
_GOODS = ("timber", "coffee", "copper wire", "salt", "wool", "paper", "olive oil", "glass", "rice", "engine parts")


def long_text(num_lines: int) -> str:
    return "The harbour's log\n\n" + "".join(itertools.islice(_log(), num_lines))


def _log() -> Iterator[str]:
    """Lines repeat facts from near and far, so that predicting them takes attention at every distance."""
    draw, voyages = random.Random(0).choice, []
    for number in itertools.count(101):
        ship, port, load = draw(_SHIPS), draw(_PORTS), f"{draw(range(10, 990))} tons of {draw(_GOODS)}"
        voyages.append((number, ship, port, load))
        yield f"On voyage {number}, the {ship} left for {port} with {load}.\n"
        earlier, ship, port, load = draw(voyages)
        yield f"A letter confirms that voyage {earlier} of the {ship} reached {port} with {load}.\n"
