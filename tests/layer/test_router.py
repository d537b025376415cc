"""The router section, against transformers' DeepSeek-V3 router and losses written out in float64."""

import pytest
import torch

from tests.support.layers import HIDDEN, assert_same, build, experts_of, step, tokens


def routed(k=2, num_experts=8, **router):
    return build(section={"router": router}, k=k, num_experts=num_experts)


def dense(ids, weights, experts):
    return torch.zeros(len(ids), experts).scatter_(1, ids.cpu(), weights.cpu())


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("groups", "top", "k"), [(4, 2, 3), (8, 3, 6), (1, 1, 2)])
def test_sigmoid_group_limited_router_is_deepseek_v3s(groups, top, k, normalize):
    deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    sizes = {"hidden_size": HIDDEN, "n_routed_experts": 32, "n_group": groups, "topk_group": top}
    config = deepseek.DeepseekV3Config(
        **sizes, num_experts_per_tok=k, norm_topk_prob=normalize, routed_scaling_factor=2.5
    )
    rules = {"num_groups": groups, "top_groups": top, "normalize": normalize, "scale": 2.5}
    gate, theirs = (
        routed(k, 32, score="sigmoid", balance="bias", **rules).eval().deepspeed_moe.gate,
        deepseek.DeepseekV3TopkRouter(config),
    )
    gate.e_score_correction_bias.normal_(std=0.2)
    theirs.load_state_dict({"weight": gate.wg.weight, "e_score_correction_bias": gate.e_score_correction_bias})
    ours, (_, weights, ids) = gate.route(tokens(200)), theirs(tokens(200).cpu())
    assert torch.equal(ours.ids.cpu().sort().values, ids.sort().values)
    torch.testing.assert_close(dense(ours.ids, ours.weights, 32), dense(ids, weights, 32))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("balance", ["aux_loss", "sequence", "none"])
@pytest.mark.parametrize("lengths", [(7, 7, 7), (7, 0, 3)])
def test_output_loss_and_router_gradient_match_float64(score, balance, lengths, device):
    layer, x = routed(score=score, balance=balance, z_loss=0.01, scale=1.5), tokens(3, 7)
    used = torch.arange(7) < torch.tensor(lengths)[:, None]
    actual = step(layer, x, *([] if used.all() else [used.to(device)]))

    layer.cpu().double().zero_grad()
    rows = x.cpu().double()[used]
    logits = layer.deepspeed_moe.gate.wg(rows)
    scores = logits.softmax(1) if score == "softmax" else logits.sigmoid()
    chosen = scores >= scores.sort(dim=1).values[:, -2:-1]
    weights = 1.5 * scores * chosen / (scores * chosen).sum(1, keepdim=True)
    output = sum(weights[:, [index]] * expert(rows) for index, expert in enumerate(experts_of(layer)))
    spans = [length for length in lengths if length] if balance == "sequence" else [sum(lengths)]
    pairs = zip((scores / scores.sum(1, keepdim=True)).split(spans), chosen.double().split(spans), strict=True)
    balancing = sum(8 / 2 * (shares.mean(0) * picks.mean(0)).sum() for shares, picks in pairs) / len(spans)
    l_aux = (balance != "none") * balancing + 0.01 * logits.logsumexp(1).square().mean()
    ((output + 1).square().sum() + 0.3 * l_aux).backward()

    name = "deepspeed_moe.gate.wg.weight"
    expected = {"output": output, "l_aux": l_aux, "counts": chosen.sum(0), name: layer.get_parameter(name).grad}
    actual["output"] = actual["output"][used]
    assert_same({key: actual[key].double() for key in expected}, {k: v.detach().double() for k, v in expected.items()})


@pytest.mark.parametrize("balance", ["aux_loss", "sequence", "none"])
def test_no_tokens_give_a_zero_loss(balance):
    assert step(routed(balance=balance, z_loss=0.1, num_groups=2, top_groups=1), tokens(2, 0))["l_aux"] == 0


def test_router_is_dropless_unless_asked():
    assert routed(k=1)(tokens(64))[0].any(dim=1).all()
    layer = build(section={"router": {}, "drop_tokens": True}, num_experts=8)
    output, _, counts = layer(tokens(64))
    assert output.any(dim=1).sum() == counts.clamp(max=8).sum() < 64


@pytest.mark.parametrize("ways", [["bias", "sequence"], ["sequence", "aux_loss"], ["aux_loss"]])
def test_a_list_of_ways_to_balance_adds_their_losses(ways):
    layer, x = routed(score="sigmoid", balance=ways).eval(), tokens(3, 7)
    alone = sum(routed(score="sigmoid", balance=way).eval()(x)[1] for way in ways)
    assert alone > 0
    torch.testing.assert_close(layer(x)[1], alone)
    assert ("deepspeed_moe.gate.e_score_correction_bias" in layer.state_dict()) == ("bias" in ways)


def test_bias_stays_fp32_and_needs_the_step_signal():
    layer = routed(balance="bias")
    layer.deepspeed_moe.gate.e_score_correction_bias.fill_(0.5001)
    assert (layer.bfloat16().state_dict()["deepspeed_moe.gate.e_score_correction_bias"] == 0.5001).all()
    with pytest.raises(RuntimeError, match=r"ds_moe_npu\.initialize"):
        layer(tokens(4).bfloat16())


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"router": {"scor": "sigmoid"}}, "moe_npu.router.scor is not a key. The nearest is 'score'"),
        ({"router": {"num_groups": 3, "top_groups": 1}}, "num_groups is 3, which does not divide num_experts, 8"),
        *(
            ({"router": {"balance": ways}}, "moe_npu.router.balance is .*, but it should be 'aux_loss', 'sequence'")
            for ways in ("biased", [], ["bias", "bias"], ["bias", "none"], ["bias", {}])
        ),
        ({"router": {"num_groups": 4}}, "Set both or neither"),
        ({"router": {"num_groups": 4, "top_groups": 1}}, "top_groups is 1.* Use 2 to 4"),
        ({"router": {}, "noisy_gate_policy": "Jitter"}, "adds no noise"),
    ],
)
def test_bad_router_is_named(section, message):
    with pytest.raises(ValueError, match=message):
        build(section=section, num_experts=8, k=3)
