"""Every public name, argument, key and flag of each release is still there."""

from pathlib import Path

import pytest

from tests.release import interface

RECORDED = {file.parent.name: file.read_text().splitlines() for file in Path(__file__).parent.glob("*/interface.txt")}


def test_the_released_interface_is_kept(ranks):
    current = ranks(2, interface.promises)[0]
    assert {"0.1.0", "21a2af0", "73a971e"} <= RECORDED.keys()
    assert [(release, line) for release, lines in RECORDED.items() for line in interface.broken(lines, current)] == []


@pytest.mark.parametrize(
    ("later", "keeps"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, b=0, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_a_signature_may_only_grow(later, keeps):
    recorded = list(interface.describe("f", lambda a, b=1, *, c=2: None))
    assert (interface.broken(recorded, list(interface.describe("f", later))) == []) == keeps
