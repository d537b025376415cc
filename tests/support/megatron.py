"""An expert in Megatron's style: linear layers that are `autograd.Function`s, late biases, and a scripted GELU."""

import warnings

import torch
from torch import nn
from torch.amp import custom_bwd, custom_fwd
from torch.nn import functional as F

from tests.support.layers import HIDDEN, WIDTH


class Product(torch.autograd.Function):
    @staticmethod
    @custom_fwd(device_type="cpu")
    def forward(ctx, rows, weight, bias, _setting):
        ctx.save_for_backward(rows, weight)
        ctx.has_bias = bias is not None
        product = torch.matmul(rows, weight.t())
        return product + bias if ctx.has_bias else product

    @staticmethod
    @custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        rows, weight = ctx.saved_tensors
        flat_grad, flat_rows = (each.contiguous().view(-1, each.shape[-1]) for each in (grad, rows))
        return (
            grad.matmul(weight),
            flat_grad.t().matmul(flat_rows),
            flat_grad.sum(dim=0) if ctx.has_bias else None,
            None,
        )


def scripted(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(function)


def gelu_of_sum(rows, bias):
    x = rows + bias
    return 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x * x * x)))


def gelu_slope(rows, bias):
    x = rows + bias
    inner = torch.tanh(0.79788456 * (x + 0.044715 * x * x * x))
    return 0.5 * (1 + inner) + 0.5 * x * (1 - inner * inner) * 0.79788456 * (1 + 0.134145 * x * x)


FORWARD, SLOPE = scripted(gelu_of_sum), scripted(gelu_slope)


class BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, bias):
        ctx.save_for_backward(rows, bias)
        return FORWARD(rows, bias)

    @staticmethod
    def backward(ctx, grad):
        grad = grad * SLOPE(*ctx.saved_tensors)
        return grad, grad


bias_gelu = BiasGelu.apply


class LateBiasLinear(nn.Linear):
    def __init__(self, inputs, outputs, bias, returns_bias):
        super().__init__(inputs, outputs, bias)
        self.returns_bias = returns_bias

    def forward(self, rows):
        if self.returns_bias:
            return Product.apply(rows, self.weight, None, False), self.bias
        return Product.apply(rows, self.weight, self.bias, False), None


class MegatronMLP(nn.Module):
    """With `returns_bias`, the last bias is left to the caller, and DeepSpeed never adds it."""

    def __init__(self, hidden=HIDDEN, width=WIDTH, swiglu=False, bias=True, returns_bias=False):
        super().__init__()
        self.up = LateBiasLinear(hidden, width * (1 + swiglu), bias, True)
        self.down, self.swiglu = LateBiasLinear(width, hidden, bias, returns_bias), swiglu

    def forward(self, x):
        pre, bias = self.up(x)
        if not self.swiglu:
            return self.down(bias_gelu(pre, bias))
        gate, up = torch.chunk(pre if bias is None else pre + bias, 2, dim=-1)
        return self.down(F.silu(gate) * up)


class InputMajor(nn.Module):
    """Its weights are [in, out], as GPT-2's are. It returns its last bias, and no kernel has its activation."""

    def __init__(self, hidden=HIDDEN, width=WIDTH):
        super().__init__()
        shapes = (hidden, width), (width,), (width, hidden), (hidden,)
        self.up, self.up_bias, self.down, self.bias = (nn.Parameter(torch.randn(shape)) for shape in shapes)

    def forward(self, x):
        pre = torch.addmm(self.up_bias, x.reshape(-1, x.size(-1)), self.up)
        return (pre * torch.sigmoid(1.702 * pre) @ self.down).view(*x.size()[:-1], -1), self.bias
