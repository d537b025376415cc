"""DeepSpeed's compiling, inference engine and log of collectives."""

from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.utils.comms_logging import CommsLogger

from ds_moe_npu import NPUMoE, explain
from tests.oldest.recording import deepspeed_at_most
from tests.support.layers import HIDDEN, PLAIN, Gated, assert_same, build, rank, spread, tokens
from tests.support.ranks import forget_groups
from tests.support.training import ds_config, model_of, outcome, start, train


def compare_compiled(kind):
    graphs, results = [], []
    traces_timers = deepspeed_at_most("0.16.9")  # of its own, which break the graph and change in the third step

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    for compiled in (False, True):
        # From the third step on, DeepSpeed's timer would wait for a GPU, and torch would compile that call.
        engine = start(model_of(kind), ds_config(2, timers={"throughput": {"synchronized": False}}))
        if compiled:
            engine.compile(backend=backend)
        losses = train(engine, 2)
        with torch.compiler.set_stance("default" if traces_timers else "fail_on_recompile"):
            results.append(outcome(engine, losses + train(engine, 2, first=2)))
        assert explain(engine).count("grouped matmul") == 2
    assert_same(*results)
    assert graphs
    places = torch._dynamo.utils.counters["graph_break"]  # each counted again for every frame around it
    # A converted model also breaks where it starts and ends, to find its padding.
    assert traces_timers or len([place for place in places if "Padding." not in place]) == 1, places
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["NPUMoE", "converted"])
def test_compiled_engine_keeps_the_fast_path_with_one_break_a_layer_and_no_recompilation(ranks, kind):
    if kind == "converted":
        pytest.importorskip("transformers")
    ranks(2, compare_compiled, kind)


def infer():
    def started(**more):
        forget_groups()
        layer = spread(NPUMoE(HIDDEN, Gated(), 4, 2, 2, **PLAIN)).eval()
        return deepspeed.init_inference(layer, dtype=torch.float32, moe={"ep_size": 2}, **more)

    x = tokens(5 + rank())
    with torch.no_grad():
        torch.testing.assert_close(started()(x)[0], build(MoE, k=2, **PLAIN).eval()(x)[0])
    with pytest.raises(ValueError, match="tp_size above 1"):
        started(tensor_parallel={"tp_size": 2}, injection_policy={Gated: "w2"})


@pytest.mark.parametrize("world", [2, 4])
def test_inference_engine_gives_the_layers_their_groups(ranks, world):
    ranks(world, infer)


def log_exchanges():
    quiet = start(model_of("NPUMoE"), ds_config(2))
    expected, sent, exchange = train(quiet, 1), [], dist.all_to_all_single

    def counting(into, rows, *args, **kwargs):
        sent.append(rows.nbytes)
        return exchange(into, rows, *args, **kwargs)

    logger = CommsLogger()
    with (
        mock.patch.object(deepspeed.comm, "comms_logger", logger),
        mock.patch.object(deepspeed.comm.comm, "comms_logger", logger),
        mock.patch.object(dist, "all_to_all_single", counting),
    ):
        settings = {"enabled": True, "prof_all": False, "prof_ops": ["all_to_all_single"]}
        assert train(start(model_of("NPUMoE"), ds_config(2, comms_logger=settings)), 1) == expected
        deepspeed.comm.log_summary(show_straggler=True)
    assert [entry[0] for entry in logger.comms_dict["all_to_all_single"].values()] == [len(sent)]
    return sent


def test_comms_logger_lists_each_exchange_and_finds_stragglers_though_the_sizes_differ(ranks):
    assert len({*map(tuple, ranks(4, log_exchanges))}) > 2
