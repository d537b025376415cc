"""The text of `NPUMoE.explain`."""

from ds_moe_npu import dispatch
from ds_moe_npu.backends import choose
from ds_moe_npu.backends.values import MLP
from ds_moe_npu.layer.routed import RoutedExperts


def explain(routed: RoutedExperts) -> str:
    settings = routed.core.settings
    weight = next(routed.experts.parameters(), routed.gate.wg.weight)
    backend, why_backend = choose(weight.device.type, settings.backend, weight.dtype)
    path = routed.experts._path()
    experts = ("one by one", path) if isinstance(path, str) else ("grouped matmul", _describe(path.mlp))
    # The other ranks and the volumes have a say too, so what ran last is the better answer.
    report = routed.core.outcome or dispatch.predict(routed.ep_size, not isinstance(path, str), settings.overlap)
    lines = {"back end": (backend.name, why_backend), "experts": experts, "schedule": (report.schedule, report.reason)}
    return "\n".join(f"{topic}: {what}" + (f" ({why})" if why else "") for topic, (what, why) in lines.items())


def _describe(mlp: MLP) -> str:
    form = ("split gated" if len(mlp.ups) == 2 else "fused gated") if mlp.activation.gated else "two-layer"
    biased = any(projection.bias is not None for projection in (*mlp.ups, mlp.down))
    return f"{form} MLP, {mlp.activation.function}" + (", with bias" if biased else "")
