"""One Adam step in JAX, as Bench.Programs.Training has it in Axon.

The inputs are a batch, its labels, then the kernel and bias of each layer.
"""

import functools

import jax
import jax.numpy as jnp

from .blocks import conv, max_pool

RATE, FIRST_DECAY, SECOND_DECAY, EPSILON = 1e-3, 0.9, 0.999, 1e-4


def mlp(x, k1, b1, k2, b2, k3, b3):
    return jax.nn.relu(jax.nn.relu(x @ k1 + b1) @ k2 + b2) @ k3 + b3


def cnn(x, k1, b1, k2, b2, k3, b3):
    x = max_pool(jax.nn.relu(conv(x, k1) + b1), 2, 2)
    x = max_pool(jax.nn.relu(conv(x, k2) + b2), 2, 2)
    return x.reshape(len(x), -1) @ k3 + b3


def adam_step(model):
    def loss(params, x, labels):
        return -jnp.take_along_axis(
            jax.nn.log_softmax(model(x, *params)), labels[:, None], 1
        ).mean()

    @jax.jit
    def step(x, labels, params, state):
        value, gradients = jax.value_and_grad(loss)(params, x, labels)
        count, first, second = state
        count += 1
        first = [FIRST_DECAY * m + (1 - FIRST_DECAY) * g for m, g in zip(first, gradients)]
        second = [SECOND_DECAY * v + (1 - SECOND_DECAY) * g * g for v, g in zip(second, gradients)]
        params = [
            p
            - RATE
            * m
            / (1 - FIRST_DECAY**count)
            / (jnp.sqrt(v / (1 - SECOND_DECAY**count)) + EPSILON)
            for p, m, v in zip(params, first, second)
        ]
        return (value, params), (count, first, second)

    @functools.cache
    def initial_state(*shapes):
        zeros = [jnp.zeros(shape) for shape in shapes]
        return jnp.zeros((), jnp.int32), zeros, zeros

    return lambda x, labels, *params: step(
        x, labels, params, initial_state(*(p.shape for p in params))
    )[0]


mlp_step = adam_step(mlp)
cnn_step = adam_step(cnn)
