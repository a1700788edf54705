"""ResNet-50 in JAX, on NHWC images."""

import jax

from . import weights
from .blocks import conv, dense, max_pool

DEPTHS = (3, 4, 6, 3)


def conv_norm(w, name, x, stride=1):
    kernel = w[f"{name}.convolution.weight"]
    parts = ("running_mean", "running_var", "weight", "bias")
    mean, variance, gain, bias = (w[f"{name}.normalization.{part}"] for part in parts)
    x = conv(x, kernel, stride)
    return (x - mean) * (gain * jax.lax.rsqrt(variance + 1e-5)) + bias


@jax.jit
def classify(w, images):
    x = jax.nn.relu(conv_norm(w, "resnet.embedder.embedder", images, 2))
    x = max_pool(x, 3, 2, [(0, 0), (1, 1), (1, 1), (0, 0)])
    for stage, depth in enumerate(DEPTHS):
        for block in range(depth):
            name = f"resnet.encoder.stages.{stage}.layers.{block}"
            stride = 2 if stage > 0 and block == 0 else 1
            shortcut = conv_norm(w, f"{name}.shortcut", x, stride) if block == 0 else x
            x = jax.nn.relu(conv_norm(w, f"{name}.layer.0", x))
            x = jax.nn.relu(conv_norm(w, f"{name}.layer.1", x, stride))
            x = jax.nn.relu(conv_norm(w, f"{name}.layer.2", x) + shortcut)
    return dense(w, "classifier.1", x.mean((1, 2)))


def resnet50(images):
    return classify(weights.load("microsoft/resnet-50"), images)
