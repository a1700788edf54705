"""The ops of a trace as `jax.lax` calls, chosen to give XLA the instructions that EXLA gives it.

Each function takes the node, then the op's attributes, then its operands. Operands arrive as Nx
leaves them, neither cast nor broadcast. Graph casts what a function returns to the node's types.
"""

import base64
import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

# Without it, JAX would guard indices with code of its own.
UNGUARDED = lax.GatherScatterMode.PROMISE_IN_BOUNDS

LAX_NAMES = {
    "negate": "neg",
    "sigmoid": "logistic",
    "count_leading_zeros": "clz",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "remainder": "rem",
    "left_shift": "shift_left",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "sum": "add",
    "product": "mul",
}


def named(name):
    """The function for an op of a trace."""
    function = globals().get(name) or globals().get(f"{name}_")
    if function is None:
        raise ValueError(f"XLA's side has no op {name}")
    return function


def from_lax(name):
    return getattr(lax, LAX_NAMES.get(name, name))


def is_kind(dtype, kind):
    return jnp.issubdtype(dtype, kind)


def cast(x, dtype):
    if x.dtype == dtype:
        return x
    if is_kind(x.dtype, jnp.complexfloating) and not is_kind(dtype, jnp.complexfloating):
        x = lax.real(x)
    return lax.convert_element_type(x, dtype)


def common_type(*dtypes):
    # NumPy's rules take a u64 and a signed integer to a float, where Nx stays with integers.
    widest = jnp.result_type(*dtypes)
    stays_whole = all(is_kind(dtype, jnp.integer) for dtype in dtypes)
    return np.dtype(np.int64) if stays_whole and not is_kind(widest, jnp.integer) else widest


def spread(node, dtype, *operands):
    """The operands in one type, and in the result's shape."""
    return [jnp.broadcast_to(cast(x, dtype), node.shape) for x in operands]


def in_result_type(node, *operands):
    return [cast(x, node.dtype) for x in operands]


# Making values


def constant(node, data):
    """The number is written in the widest type of its kind."""
    kinds = (
        (jnp.integer, np.int64),
        (jnp.complexfloating, np.complex128),
        (np.generic, np.float64),
    )
    wide = next(wide for kind, wide in kinds if is_kind(node.dtype, kind))
    number = np.frombuffer(base64.b64decode(data), wide).reshape(()).astype(node.dtype)
    return lax.broadcast(number, node.shape) if node.shape else number


def literal(node, data):
    return np.frombuffer(base64.b64decode(data), node.dtype).reshape(node.shape)


def iota(node, axis):
    if axis is None:
        return lax.iota(node.dtype, math.prod(node.shape)).reshape(node.shape)
    return lax.broadcasted_iota(node.dtype, node.shape, axis)


def eye(node):
    rank = len(node.shape)
    return lax.eq(*(lax.broadcasted_iota(np.uint32, node.shape, rank - back) for back in (2, 1)))


# Elementwise


def unary(node, name, x):
    if name == "abs":
        return x if is_kind(x.dtype, jnp.unsignedinteger) else lax.abs(x)
    if name in ("floor", "ceil", "round") and is_kind(x.dtype, jnp.integer):
        return x
    return from_lax(name)(cast(x, node.dtype))


def binary(node, name, a, b):
    a, b = spread(node, common_type(a.dtype, b.dtype, node.dtype), a, b)
    if name == "right_shift":
        unsigned = is_kind(node.dtype, jnp.unsignedinteger)
        return (lax.shift_right_logical if unsigned else lax.shift_right_arithmetic)(a, b)
    if name == "pow" and is_kind(a.dtype, jnp.integer):
        return jnp.power(a, b)
    return from_lax(name)(a, b)


def compare(node, name, _stored_type, a, b):
    return from_lax(name)(*spread(node, common_type(a.dtype, b.dtype), a, b))


def logical(node, name, a, b):
    return from_lax(name)(*spread(node, np.bool_, a, b))


def conjugate(node, x):
    return lax.conj(cast(x, node.dtype))


def imag(_node, x):
    return jnp.imag(x)


def is_nan(_node, x):
    return lax.ne(x, x)


def is_infinity(_node, x):
    return jnp.isinf(x)


def as_type(_node, x):
    return x


def bitcast(node, x):
    return lax.bitcast_convert_type(x, node.dtype)


def select(node, predicate, then, otherwise):
    predicate = cast(predicate, np.bool_)
    predicate = jnp.broadcast_to(predicate, node.shape) if predicate.ndim else predicate
    return lax.select(predicate, *spread(node, node.dtype, then, otherwise))


def clip(node, x, least, greatest):
    return lax.clamp(*in_result_type(node, least, x, greatest))


# Moving data


def reshape(node, x):
    return lax.reshape(x, node.shape)


def broadcast(node, axes, x):
    return lax.broadcast_in_dim(x, node.shape, axes)


def transpose(_node, axes, x):
    return lax.transpose(x, axes)


def reverse(_node, axes, x):
    return lax.rev(x, axes)


def pad(node, config, x, fill):
    return lax.pad(*in_result_type(node, x, fill), [tuple(axis) for axis in config])


def concatenate(node, axis, *parts):
    return lax.concatenate(in_result_type(node, *parts), axis)


def stack(node, axis, *parts):
    return concatenate(node, axis, *(lax.expand_dims(part, [axis]) for part in parts))


def offsets(node, starts):
    """The starts in the type of those that are computed, or in 32 bits if that is narrower."""
    computed = [x.dtype for x, known in zip(starts[::-1], node.known[::-1]) if known is None]
    dtype = common_type(*computed) if computed else np.dtype(np.int32)
    return [cast(x, dtype if dtype.itemsize >= 4 else np.int32) for x in starts]


def slice_(node, lengths, strides, x, *starts):
    if None in node.known[1:]:
        x = lax.dynamic_slice(x, offsets(node, starts), lengths, allow_negative_indices=False)
        first = np.zeros(x.ndim, int)
    else:
        first = np.clip(node.known[1:], 0, np.subtract(x.shape, lengths)).astype(int)
    return lax.slice(x, first.tolist(), (first + lengths).tolist(), strides)


def put_slice(node, x, update, *starts):
    x, update = in_result_type(node, x, update)
    return lax.dynamic_update_slice(x, update, offsets(node, starts), allow_negative_indices=False)


def gather_at(x, indices, axes, kept):
    """Gathers along `axes`. `kept` gives the other axes' places in the result."""
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    numbers = lax.GatherDimensionNumbers(tuple(kept), tuple(axes), tuple(axes))
    return lax.gather(x, indices, numbers, sizes, mode=UNGUARDED)


def gather(node, axes, x, indices):
    return gather_at(x, indices, axes, range(indices.ndim - 1, len(node.shape)))


def take(node, axis, x, indices):
    kept = [*range(axis), *range(axis + indices.ndim, len(node.shape))]
    return gather_at(x, lax.expand_dims(indices, [indices.ndim]), [axis], kept)


def scatter_with(combine, node, axes, x, indices, updates):
    x, updates = in_result_type(node, x, updates)
    window = tuple(range(indices.ndim - 1, updates.ndim))
    numbers = lax.ScatterDimensionNumbers(window, tuple(axes), tuple(axes))
    return combine(x, indices, updates, numbers, mode=UNGUARDED)


indexed_add = functools.partial(scatter_with, lax.scatter_add)
indexed_put = functools.partial(scatter_with, lax.scatter)


# Reducing and sorting


def identity(reduction, dtype):
    if is_kind(dtype, jnp.integer):
        least, greatest = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    else:
        least, greatest = -np.inf, np.inf
    return np.array({"sum": 0, "product": 1, "min": greatest, "max": least}[reduction], dtype)


def fold(node, axes, combine, x, initial):
    x, initial = in_result_type(node, x, initial)
    return lax.reduce(x, initial, combine, sorted(axes)).reshape(node.shape)


def reduce(node, reduction, axes, x):
    return fold(node, axes, from_lax(reduction), x, identity(reduction, node.dtype))


def all_(node, axes, x):
    return lax.reduce_and(cast(x, np.bool_), sorted(axes)).reshape(node.shape)


def any_(node, axes, x):
    return lax.reduce_or(cast(x, np.bool_), sorted(axes)).reshape(node.shape)


def arg_extreme(node, extreme, axis, last_wins, x):
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    found = from_lax(f"arg{extreme}")(lax.rev(x, [axis]) if last_wins else x, axis, node.dtype)
    return (x.shape[axis] - 1 - found if last_wins else found).reshape(node.shape)


def columns(axes):
    """The three settings of each window or convolution axis, and its padding."""
    return [tuple(axis[i] for axis in axes) for i in range(3)] + [tuple(tuple(a[3:]) for a in axes)]


def window_fold(node, axes, combine, x, initial):
    sizes, strides, dilations, padding = columns(axes)
    x, initial = in_result_type(node, x, initial)
    return lax.reduce_window(x, initial, combine, sizes, strides, padding, None, dilations)


def window(node, reduction, axes, x):
    return window_fold(node, axes, from_lax(reduction), x, identity(reduction, node.dtype))


def window_scatter(node, extreme, axes, x, source, initial):
    sizes, strides, _dilations, padding = columns(axes)
    x, source, initial = in_result_type(node, x, source, initial)
    return initial + lax.select_and_scatter_add_p.bind(
        source,
        x,
        select_prim=lax.gt_p if extreme == "max" else lax.lt_p,
        window_dimensions=sizes,
        window_strides=strides,
        padding=padding,
    )


def sort(_node, axis, descending, x):
    ascending = lax.sort(x, axis, is_stable=False)
    return lax.rev(ascending, [axis]) if descending else ascending


def argsort(node, axis, descending, x):
    """Always stable, so that ties can be compared. JAX takes no comparator to descend with."""
    turn = (lambda y: lax.rev(y, [axis])) if descending else (lambda y: y)
    return turn(lax.sort([turn(x), turn(iota(node, axis))], axis, is_stable=True)[1])


def top_k(node, x):
    return lax.top_k(x, node.shape[-1])


# Products, transforms and factors


def dot(node, contract_a, batch_a, contract_b, batch_b, a, b):
    axes = (contract_a, contract_b), (batch_a, batch_b)
    return lax.dot_general(*in_result_type(node, a, b), axes)


def conv(node, axes, feature_groups, batch_groups, orders, x, kernel):
    strides, input_dilation, kernel_dilation, padding = columns(axes)
    return lax.conv_general_dilated(
        *in_result_type(node, x, kernel),
        strides,
        padding,
        input_dilation,
        kernel_dilation,
        lax.ConvDimensionNumbers(*map(tuple, orders)),
        feature_groups,
        batch_groups,
    )


def fft(node, axis, inverse, x):
    return (jnp.fft.ifft if inverse else jnp.fft.fft)(cast(x, node.dtype), node.shape[axis], axis)


def fft2(node, axes, inverse, x):
    lengths = [node.shape[axis] for axis in axes]
    return (jnp.fft.ifft2 if inverse else jnp.fft.fft2)(cast(x, node.dtype), lengths, axes)


def real_fft(node, axis, length, inverse, x):
    if inverse:
        return jnp.fft.irfft(x, length, axis)
    return jnp.fft.rfft(cast(x, jnp.finfo(node.dtype).dtype), length, axis)


def triangular_solve(node, lower, left_side, transform, a, b):
    a, b = in_result_type(node, a, b)
    b = lax.expand_dims(b, [b.ndim - (not left_side)]) if b.ndim < a.ndim else b
    a = jnp.conj(a) if transform == "conjugate" else a
    options = {"left_side": left_side, "lower": lower, "transpose_a": transform == "transpose"}
    return lax.linalg.triangular_solve(a, b, **options).reshape(node.shape)


# EXLA calls kernels of its own for these two, and LAPACK stands in for them.


def qr(node, x):
    return lax.linalg.qr(cast(x, node.dtype), full_matrices=node.shape[-1] > min(x.shape[-2:]))


def eigh(node, _epsilon, x):
    vectors, values = lax.linalg.eigh(cast(x, node.dtype))
    order = jnp.argsort(-jnp.abs(values))
    return (
        jnp.take_along_axis(values, order, -1),
        jnp.take_along_axis(vectors, order[..., None, :], -1),
    )
