"""Objects of classes that the commands do not know: never imported, and given back to the job that has them."""

import importlib
import sys

import pytest
import torch

from tests.checkpoint.jobs import succeed
from tests.checkpoint.test_commands import MODEL, RESHARD, TAG, edit, refusal

OWN_CLASSES = """
import argparse, collections, dataclasses, enum, functools, pathlib
import numpy, torch

Kind = enum.Enum("Kind", "encoder decoder")
Pair = collections.namedtuple("Pair", "left right")

class Table(dict): pass
class Row(list): pass
class Marked(torch.Tensor): pass

class Outer:
    @dataclasses.dataclass(slots=True)
    class Inner:
        size: int

class Node:
    def __init__(self, peers):
        self.peers = peers
    def __reduce__(self):
        return Node, (self.peers,)

def state():
    args = argparse.Namespace(kind=Kind.decoder, dtype=torch.bfloat16, init=functools.partial(max, 3), cls=Outer)
    args.me, args.mask = args, torch.arange(6).view(2, 3).t()
    node = Node([])
    node.peers.append(node)
    plain = [
        {Kind.encoder: Pair(1, b"\\xff")}, Table(a=1, b=2), Row([1, 2]), Outer.Inner(4), frozenset({Kind.encoder}),
        collections.defaultdict(list, é=[1]), collections.deque([1, 2], 5), pathlib.Path("data"), range(3), 1j,
        numpy.str_("name"), numpy.int64(3), torch.device("cpu"),
    ]
    tensors = [torch.eye(3).to_sparse(), torch.ones(2).as_subclass(Marked), torch.tensor([1j]).conj()]
    return {"args": args, "again": args, "node": node, "plain": plain, "tensors": tensors}
"""


@pytest.fixture
def own_classes(tmp_path, monkeypatch):
    (tmp_path / "own_classes.py").write_text(OWN_CLASSES, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module("own_classes")
    sys.modules.pop("own_classes", None)


def test_unknown_objects_are_not_imported_and_come_back_after_reshard(checkpoint, tmp_path, own_classes):
    edit(checkpoint / TAG / MODEL, lambda state: state.update(own_classes().state()))
    del sys.modules["own_classes"]
    succeed("export", checkpoint, tmp_path / "exported")
    succeed(*RESHARD, checkpoint, tmp_path / "out")
    assert "own_classes" not in sys.modules

    state, module = torch.load(tmp_path / "out" / TAG / MODEL, weights_only=False), own_classes()
    args, expected = state["args"], module.state()
    assert (args.kind, args.dtype, args.init(1), args.cls) == (module.Kind.decoder, torch.bfloat16, 3, module.Outer)
    assert args.me is args is state["again"]
    assert state["node"].peers == [state["node"]]
    assert state["plain"] == expected["plain"]
    for key in ("plain", "tensors"):
        assert list(map(type, state[key])) == list(map(type, expected[key]))
    torch.testing.assert_close([args.mask, *state["tensors"]], [expected["args"].mask, *expected["tensors"]])


def test_weight_of_an_unknown_class_is_named_by_export(checkpoint, own_classes):
    edit(checkpoint / TAG / MODEL, lambda state: state["module"].update(odd=own_classes().Row()))
    assert "odd is a own_classes.Row" in refusal(("export",), checkpoint)
