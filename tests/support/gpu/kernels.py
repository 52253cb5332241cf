"""Operators that torch has only for CUDA, written from their definitions."""

import functools
import sys
import types

import torch
from torch.utils._pytree import tree_map_only

from .bindings import bookkeeping

_library = torch.library.Library("aten", "IMPL")
_kernels = []


def install():
    _library.impl("set_", _set_to_nothing, "CUDA")
    for function in _kernels:
        _library.impl(function.__name__, function, "CUDA")
    # Without its CUDA kernels, bitsandbytes uses those that it has written in torch.
    sys.modules["bitsandbytes.backends.cuda.ops"] = types.ModuleType("ops")


def kernel(function):
    """The function has the operator's name. Like a real kernel, it counts as allocating only its results."""

    @functools.wraps(function)
    def fused(*args, **kwargs):
        with bookkeeping():
            results = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, torch.clone, results)

    _kernels.append(fused)
    return fused


def _set_to_nothing(tensor):
    return tensor.set_(tensor.new_empty(0).untyped_storage(), 0, (0,), (1,))


@kernel
def histc(x, bins=100, min=0, max=0):
    """CUDA's takes integers too."""
    counts = x.new_empty(bins, dtype=torch.float64)
    return torch.ops.aten.histc.out(x.double(), bins, min, max, out=counts).to(x.dtype)


# SyncBatchNorm.


def _all_but_channels(x):
    return [dim for dim in range(x.ndim) if dim != 1]


def _along_channels(vector, x):
    return vector.view(1, -1, *[1] * (x.ndim - 2))


def _at_least_fp32(x):
    return x if x.dtype == torch.float64 else x.float()


def _scale(inverse_std, weight, x):
    return _along_channels(inverse_std if weight is None else inverse_std * weight, x)


@kernel
def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(_at_least_fp32(x), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


@kernel
def batch_norm_gather_stats_with_counts(x, means, inverse_stds, running_mean, running_variance, momentum, eps, counts):
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (means * shares).sum(0)
    variances = inverse_stds**-2 - eps
    variance = ((variances + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        unbiased = variance * total / (total - 1)
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_variance.lerp_(unbiased.to(running_variance.dtype), momentum)
    return mean, (variance + eps).rsqrt()


@kernel
def batch_norm_elemt(x, weight, bias, mean, inverse_std, eps):
    y = (x - _along_channels(mean, x)) * _scale(inverse_std, weight, x)
    if bias is not None:
        y = y + _along_channels(bias, x)
    return y.to(x.dtype)


@kernel
def batch_norm_backward_reduce(gradient, x, mean, inverse_std, weight, *wanted):
    total = _at_least_fp32(gradient).sum(_all_but_channels(x))
    product = (gradient * (x - _along_channels(mean, x))).sum(_all_but_channels(x))
    dtype = total.dtype if weight is None else weight.dtype
    return total, product, (product * inverse_std).to(dtype), total.to(dtype)


@kernel
def batch_norm_backward_elemt(gradient, x, mean, inverse_std, weight, total, product, counts):
    through_mean = _along_channels(total / counts.sum(), x)
    through_variance = (x - _along_channels(mean, x)) * _along_channels(product / counts.sum() * inverse_std**2, x)
    return ((gradient - through_mean - through_variance) * _scale(inverse_std, weight, x)).to(x.dtype)


# Recurrent cells, with the gates' letters from torch's documentation. The last result holds what backward needs.


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _bias_gradient(of_gates, has_bias):
    return of_gates.sum(0) if has_bias else None


@kernel
def _thnn_fused_lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    gates = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    i, f, g, o = gates
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat(gates, 1)


@kernel
def _thnn_fused_lstm_cell_backward_impl(of_hidden, of_cell, old_cell, cell, kept, has_bias):
    i, f, g, o = kept.chunk(4, 1)
    squashed = cell.tanh()
    if of_hidden is None:
        of_hidden = torch.zeros_like(cell)
    if of_cell is None:
        of_cell = torch.zeros_like(cell)
    of_cell = of_cell + of_hidden * o * (1 - squashed**2)
    of_i = of_cell * g * i * (1 - i)
    of_f = of_cell * old_cell * f * (1 - f)
    of_g = of_cell * i * (1 - g**2)
    of_o = of_hidden * squashed * o * (1 - o)
    of_gates = torch.cat([of_i, of_f, of_g, of_o], 1)
    return of_gates, of_cell * f, _bias_gradient(of_gates, has_bias)


@kernel
def _thnn_fused_gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    input_r, input_z, input_n = _biased(from_input, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(from_hidden, hidden_bias).chunk(3, 1)
    r = (input_r + hidden_r).sigmoid()
    z = (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, hidden_n], 1)


@kernel
def _thnn_fused_gru_cell_backward(gradient, kept, has_bias):
    r, z, n, hidden, hidden_n = kept.chunk(5, 1)
    of_n = gradient * (1 - z) * (1 - n**2)
    of_z = gradient * (hidden - n) * z * (1 - z)
    of_r = of_n * hidden_n * r * (1 - r)
    of_input_gates = torch.cat([of_r, of_z, of_n], 1)
    of_hidden_gates = torch.cat([of_r, of_z, of_n * r], 1)
    of_biases = _bias_gradient(of_input_gates, has_bias), _bias_gradient(of_hidden_gates, has_bias)
    return of_input_gates, of_hidden_gates, gradient * z, *of_biases
