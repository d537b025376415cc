"""Every public name, argument, key and flag of the release is still there."""

from pathlib import Path

import pytest

from tests.release import interface

RECORDED = Path(__file__).with_name("0.1.0").joinpath("interface.txt").read_text().splitlines()


def test_the_released_interface_is_kept(ranks):
    assert interface.broken(RECORDED, ranks(2, interface.promises)[0]) == []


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
