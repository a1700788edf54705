"""distilgpt2 in JAX, generating inside one compiled loop with a key-value cache."""

import functools

import jax
import jax.numpy as jnp
from jax import lax, random

from . import weights
from .blocks import attend, dense, layer_norm

LAYERS, HEADS, WIDTH = 6, 12, 768
NEW_TOKENS, TOP_K, TOP_P = 24, 40, 0.9


def next_logits(w, ids, offset, cache):
    positions = offset + jnp.arange(ids.shape[1])
    visible = jnp.arange(cache[0][0].shape[1]) <= positions[:, None]
    x = w["transformer.wte.weight"][ids] + w["transformer.wpe.weight"][positions]
    updated = []
    for i, past in enumerate(cache):
        layer = f"transformer.h.{i}"
        q, *new = jnp.split(
            dense(w, f"{layer}.attn.c_attn", layer_norm(w, f"{layer}.ln_1", x)), 3, -1
        )
        updated.append(
            [lax.dynamic_update_slice_in_dim(*pair, offset, 1) for pair in zip(past, new)]
        )
        x += dense(w, f"{layer}.attn.c_proj", attend(q, *updated[-1], HEADS, visible))
        hidden = jax.nn.gelu(dense(w, f"{layer}.mlp.c_fc", layer_norm(w, f"{layer}.ln_2", x)))
        x += dense(w, f"{layer}.mlp.c_proj", hidden)
    return w["transformer.wte.weight"] @ layer_norm(w, "transformer.ln_f", x[0, -1]), updated


@functools.partial(jax.jit, static_argnums=0)
def generate(choose, w, ids, key):
    def step(ids, offset, cache, key):
        key, draw = random.split(key)
        logits, cache = next_logits(w, ids, offset, cache)
        return choose(logits, draw).reshape(1, 1), cache, key

    def body(state, offset):
        state = step(state[0], offset, *state[1:])
        return state, state[0][0, 0]

    length = ids.shape[1]
    empty = jnp.zeros((1, length + NEW_TOKENS, WIDTH))
    first = step(ids, 0, [[empty, empty]] * LAYERS, key)
    _, rest = lax.scan(body, first, length + jnp.arange(NEW_TOKENS - 1))
    return jnp.concatenate([first[0], rest[None]], 1)


def likeliest(logits, _key):
    return logits.argmax()


def nucleus_sample(logits, key):
    logits = jnp.where(logits < lax.top_k(logits, TOP_K)[0][-1], -jnp.inf, logits)
    order = jnp.argsort(logits)
    in_tail = jnp.cumsum(jax.nn.softmax(logits[order])) <= 1 - TOP_P
    logits = logits.at[order].set(jnp.where(in_tail, -jnp.inf, logits[order]))
    return random.choice(random.split(key)[1], logits.size, p=jax.nn.softmax(logits))


def distilgpt2(ids):
    return generate(likeliest, weights.load("distilbert/distilgpt2"), ids, random.PRNGKey(0))


def distilgpt2_sampled(ids, seed):
    # Nx.Random has the bit stream that JAX had before it made Threefry partitionable.
    with jax.threefry_partitionable(False):
        return generate(
            nucleus_sample, weights.load("distilbert/distilgpt2"), ids, random.PRNGKey(seed)
        )
