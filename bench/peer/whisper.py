"""whisper-tiny in JAX, from audio samples to the logits of given decoder tokens."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

from . import weights
from .blocks import attend, dense, gelu, layer_norm

REPOSITORY = "openai/whisper-tiny"
LAYERS, HEADS = 4, 6
SAMPLES, FRAME, HOP = 480_000, 400, 160


def config(name):
    return json.loads(
        (pathlib.Path(weights.folder(REPOSITORY)) / f"{name}_config.json").read_text()
    )


def features(audio):
    padded = np.pad(
        np.pad(audio.astype(np.float64), (0, SAMPLES - audio.size)), FRAME // 2, "reflect"
    )
    frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[::HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(FRAME + 1)[:-1])) ** 2
    mel = np.log10(np.maximum(power @ np.array(config("preprocessor")["mel_filters"]).T, 1e-10))
    return ((np.maximum(mel, mel.max() - 8) + 4) / 4)[None].astype(np.float32)


def attention(w, name, x, source=None, visible=True):
    x = layer_norm(w, f"{name}_layer_norm", x)
    k, v = (dense(w, f"{name}.{part}_proj", x if source is None else source) for part in "kv")
    return dense(w, f"{name}.out_proj", attend(dense(w, f"{name}.q_proj", x), k, v, HEADS, visible))


def feed_forward(w, layer, x):
    return dense(
        w,
        f"{layer}.fc2",
        gelu(dense(w, f"{layer}.fc1", layer_norm(w, f"{layer}.final_layer_norm", x))),
    )


def encode(w, x):
    for name, stride in (("model.encoder.conv1", 1), ("model.encoder.conv2", 2)):
        layout = ("NWC", "WIO", "NWC")
        x = jax.lax.conv_general_dilated(
            x, w[f"{name}.weight"], [stride], [(1, 1)], dimension_numbers=layout
        )
        x = gelu(x + w[f"{name}.bias"])
    x += w["model.encoder.embed_positions.weight"]
    for layer in (f"model.encoder.layers.{i}" for i in range(LAYERS)):
        x += attention(w, f"{layer}.self_attn", x)
        x += feed_forward(w, layer, x)
    return layer_norm(w, "model.encoder.layer_norm", x)


@jax.jit
def decode(w, mel, ids):
    encoded, table, length = encode(w, mel), w["model.decoder.embed_tokens.weight"], ids.shape[1]
    x = table[ids] + w["model.decoder.embed_positions.weight"][:length]
    for layer in (f"model.decoder.layers.{i}" for i in range(LAYERS)):
        x += attention(w, f"{layer}.self_attn", x, visible=jnp.tri(length, dtype=bool))
        x += attention(w, f"{layer}.encoder_attn", x, encoded)
        x += feed_forward(w, layer, x)
    return layer_norm(w, "model.decoder.layer_norm", x) @ table.T


def logits(mel, ids):
    return decode(weights.load(REPOSITORY), mel, ids)


def transcribe(audio, prompt, count):
    """`count` greedy tokens after the prompt. Attention is causal, so padding is unseen."""
    generation, mel = config("generation"), features(audio)
    ids = np.pad(prompt, (0, int(count)))[None]
    for position in range(prompt.size, ids.size):
        scores = np.array(logits(mel, ids)[0, position - 1])
        scores[[*generation["suppress_tokens"], generation["eos_token_id"]]] = -np.inf
        ids[0, position] = scores.argmax()
    return ids[0, prompt.size :]


def melody():
    """Three seconds of notes over faint noise: enough for the model to write something down."""
    time = np.arange(48_000) / 16_000
    pitch = 220 * 2 ** (np.array([0, 4, 7, 12, 7, 4])[(time * 2).astype(int)] / 12)
    notes = sum(np.sin(2 * np.pi * n * pitch * time) / n for n in range(1, 6)) * np.exp(
        -3 * (time * 2 % 1)
    )
    return (0.2 * notes + 0.003 * np.random.default_rng(0).standard_normal(time.size)).astype(
        np.float32
    )
