"""What ZeRO-3 adds to an expert's modules does not get in the way of the trace in each pass."""

import contextvars

from torch.nn import functional as F

from ds_moe_npu import explain
from tests.hf.models import close
from tests.support.layers import Gated
from tests.zero3.jobs import Ours, engine_of, train, train_plainly

SCALE = contextvars.ContextVar("scale", default=0.5)


def _model(ep_size):
    return Ours(ep_size, expert=lambda: Gated(act=lambda x: F.silu(x) * SCALE.get()), num_experts=16)


def _train():
    engine = engine_of(_model(2), 2)
    close(train(engine), train_plainly(_model(1).to(engine.device)))
    assert explain(engine).count("experts: grouped matmul") == 2, explain(engine)


def test_experts_that_read_unwatched_state_stay_on_the_grouped_path(ranks):
    ranks(2, _train)
