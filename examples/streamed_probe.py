"""A linear probe on a stream of bfloat16 activations that are never held together.

A frozen random layer stands in for a large network. One pass reduces its activations to a Summary, from which
every ridge is then fitted without running the network again.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxmlr

WIDTH, BATCH, COPIES = 512, 256, 8

images, labels = load_digits(return_X_y=True)
images, test_images, labels, test_labels = train_test_split(images / 16, labels, test_size=517, random_state=0)
layer = jax.random.normal(jax.random.key(0), (64, WIDTH), jnp.bfloat16) / 8


@jax.jit
def activations(images):
    return jax.nn.relu((images.astype(jnp.bfloat16) - 0.5) @ layer)


def batches(copies):
    """Noisy copies of the training images, as (activations, one-hot labels)."""
    rng = np.random.default_rng(0)
    for _ in range(copies):
        noisy = images + rng.normal(scale=0.1, size=images.shape)
        for at in range(0, len(images), BATCH):
            yield activations(noisy[at : at + BATCH]), jax.nn.one_hot(labels[at : at + BATCH], 10, dtype=jnp.bfloat16)


summary = jaxmlr.summarize_stream(batches(COPIES))
print(summary)

test_activations, accuracies = activations(test_images), {}
for ridge in (0.1, 10.0, 1000.0, 100_000.0):
    probe = summary.fit(fit_intercept=True, ridge=ridge)
    accuracies[ridge] = float(np.mean(probe.predict(test_activations).argmax(1) == test_labels))
    print(f"ridge {ridge:>8g}: {accuracies[ridge]:.1%} of unseen digits right")
