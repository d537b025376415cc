"""Filling the two gaps in Triton's interpreter that Liger's kernels run into."""

from unittest import mock

import numpy as np


def patches():
    """The interpreter leaves float arguments as Python's, where a GPU has fp32 scalars. And it has no libdevice."""
    from liger_kernel.ops import geglu, layer_norm, rms_norm
    from triton.runtime import interpreter

    stock, tl = interpreter._implicit_cvt, interpreter.tl

    def convert(argument):
        if not isinstance(argument, float):
            return stock(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    return [
        mock.patch.object(interpreter, "_implicit_cvt", convert),
        *(mock.patch.object(each, "rsqrt", lambda x: 1 / tl.sqrt(x)) for each in (layer_norm, rms_norm)),
        mock.patch.object(geglu, "tanh", lambda x: 2 / (1 + tl.exp(-2 * x)) - 1),
    ]
