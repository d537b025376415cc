"""The grouped matmul with one output, unquantised or in its weight-only mode; and `npu_anti_quant`."""

import itertools

import torch

from tests.ascend.models.registry import FLOATS, model, require, unwritten


def transposed(tensor):
    """As CANN decides it: from the strides alone."""
    (height, width), (down, across) = tensor.shape[-2:], tensor.stride()[-2:]
    return down == 1 and across == height and (height, width) != (1, 1)


def _spans(group_list, group_list_type, rows):
    require(group_list is not None and group_list.dim() == 1 and group_list.dtype == torch.int64, "group_list is int64")
    require(group_list_type in (0, 1), "group_list_type 2 is for int8")
    require(group_list_type == 0 or len(group_list) > 1, "a list of counts needs two groups")
    ends = (group_list.cumsum(0) if group_list_type == 1 else group_list).tolist()
    spans = [slice(start, stop) for start, stop in itertools.pairwise([0, *ends])]
    require(all(span.start <= span.stop <= rows for span in spans), "the groups run past the rows")
    require(len(spans) <= 1024, "at most 1024 groups")
    return spans


@model("npu_grouped_matmul")
def grouped_matmul(
    x, weight, *, bias=None, group_list=None, split_item=0, group_type=None, group_list_type=0, **antiquant
):
    require(len(x) == 1 and x[0].dim() == 2 and split_item in (2, 3), "one input matrix and one output")
    require(group_type in (0, 2), "group_type is 0 or 2")
    (x,) = x
    if antiquant:
        require(group_type == 0, "the weight-only mode splits rows")
        weight = [_dequantised(x.dtype, *weight, *antiquant["antiquant_scale"], *antiquant["antiquant_offset"])]
    require(x.dtype in FLOATS and all(matrix.dtype == x.dtype for matrix in weight), "both sides have one float dtype")
    require(all(matrix.shape[-2] == x.shape[1] for matrix in weight), "the inner sizes differ")
    require(all((t.mT if transposed(t) else t).is_contiguous() for t in [x, *weight]), "contiguous or transposed")
    widths = (x.shape[0 if group_type == 2 else 1], weight[0].shape[-1])
    require(min(widths) > 0 and max(widths) < 65536, "widths run from 1 to 65535")
    if group_type == 2:
        return [_split_sum(x, weight, bias, _spans(group_list, group_list_type, x.shape[1]))]
    return [_split_rows(x, weight, bias, _spans(group_list, group_list_type, x.shape[0]))]


def _int4(words):
    """Eight signed values from each int32, the first from its lowest bits."""
    values = (words[..., None].long() >> torch.arange(0, 32, 4)) & 15
    return torch.where(values < 8, values, values - 16).flatten(-2)


def _dequantised(dtype, weight, scale, offset):
    require(dtype != torch.float32 and scale.dtype == offset.dtype == dtype, "16-bit rows, scales and offsets")
    require(scale.shape == offset.shape and scale.is_contiguous() and offset.is_contiguous(), "offsets like scales")
    # torch_npu 2.7.1 gives a transposed int4 weight's output the wrong width.
    require(weight.dtype in (torch.int8, torch.int32) and weight.is_contiguous(), "int8, or int4 in int32")
    require(scale.dim() == 2 or weight.dtype == torch.int32, "int8 has one scale for each output")
    codes = weight if weight.dtype == torch.int8 else _int4(weight)
    scale, offset = (each.view(len(each), -1, 1, each.shape[-1]) for each in (scale, offset))
    require(scale.shape[::3] == codes.shape[::2] and codes.shape[1] % scale.shape[1] == 0, "the scales fit")
    return ((codes.unflatten(1, (scale.shape[1], -1)) + offset.float()) * scale.float()).flatten(1, 2).to(dtype)


@model("npu_anti_quant")
def anti_quant(x, scale, *, offset=None, dst_dtype=None, src_dtype=None):
    require(x.dtype == torch.int32 and offset is None, "modelled only for int4 without offsets")
    require(scale.dtype in (torch.float32, torch.bfloat16) and scale.shape in [(1,), (8 * x.shape[-1],)], "the scales")
    # Newer schemas take ScalarType's number.
    dtype = {5: torch.float16, 15: torch.bfloat16}.get(dst_dtype, dst_dtype)
    require(dtype in (torch.float16, torch.bfloat16), "the result has 16 bits")
    return (_int4(x) * scale.float()).to(dtype)


def _split_rows(x, weight, bias, spans):
    require(not transposed(x), "x may not be transposed")
    if weight[0].dim() == 3:
        require(len(weight) == 1 and (not bias or (len(bias) == 1 and bias[0].dim() == 2)), "one weight, one bias")
        weight, bias = weight[0], bias[0].unbind(0) if bias else None
    else:
        require(len(weight) <= 128, "at most 128 weights in a list")
        require(x.dtype != torch.float32, "fp32 needs one 3-D weight")
        require(len({transposed(matrix) for matrix in weight}) == 1, "all weights are transposed, or none")
    require(len(weight) == len(spans), "one weight per group")
    output = unwritten(len(x), weight[0].shape[1], dtype=x.dtype)
    if bias:
        wanted = torch.float32 if x.dtype == torch.bfloat16 else x.dtype
        require(all(vector.dtype == wanted for vector in bias), f"the bias must be {wanted}")
        require([vector.shape for vector in bias] == [output.shape[1:]] * len(spans), "one bias vector per group")
    for group, span in enumerate(spans):
        output[span] = x[span].float() @ weight[group].float() + (bias[group].float() if bias else 0)
    return output


def _split_sum(x, weight, bias, spans):
    require(len(weight) == 1 and weight[0].dim() == 2 and not bias, "one matrix on the right, and no bias")
    (right,) = weight
    if len(right) == 0:
        return unwritten(len(spans), len(x), right.shape[1], dtype=x.dtype)
    require(transposed(x) and not transposed(right), "x must be a transposed view, and the weight must not")
    return torch.stack([x[:, span].float() @ right[span].float() for span in spans]).to(x.dtype)
