"""all-MiniLM-L6-v2 in JAX."""

import jax
import jax.numpy as jnp

from . import weights
from .blocks import attend, dense, gelu, layer_norm

LAYERS, HEADS, EPSILON = 6, 12, 1e-12


def minilm_weights(dtype=jnp.float32):
    return weights.load("sentence-transformers/all-MiniLM-L6-v2", dtype)


@jax.jit
def encode(w, ids, mask):
    x = (
        w["embeddings.word_embeddings.weight"][ids]
        + w["embeddings.token_type_embeddings.weight"][0]
    )
    x += w["embeddings.position_embeddings.weight"][: ids.shape[1]]
    x = layer_norm(w, "embeddings.LayerNorm", x, EPSILON)
    for layer in (f"encoder.layer.{i}" for i in range(LAYERS)):
        q, k, v = (
            dense(w, f"{layer}.attention.self.{part}", x) for part in ("query", "key", "value")
        )
        x += dense(
            w, f"{layer}.attention.output.dense", attend(q, k, v, HEADS, mask[:, None, None] > 0)
        )
        x = layer_norm(w, f"{layer}.attention.output.LayerNorm", x, EPSILON)
        x += dense(w, f"{layer}.output.dense", gelu(dense(w, f"{layer}.intermediate.dense", x)))
        x = layer_norm(w, f"{layer}.output.LayerNorm", x, EPSILON)
    return x


def minilm(ids, mask):
    return encode(minilm_weights(), ids, mask)


def minilm_bf16(ids, mask):
    return encode(minilm_weights(jnp.bfloat16), ids, mask)
