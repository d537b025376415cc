"""Every name, argument, key and flag that the released manual shows is still there. `interface.txt` lists them."""

from pathlib import Path

import pytest

from tests.release import interface


def test_the_released_interface_is_kept(ranks):
    recorded = Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert interface.broken(recorded, ranks(2, interface.promises)[0]) == []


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
