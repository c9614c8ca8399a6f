"""A least-squares layer trained end to end with Optax.

The network's last layer has no parameters: each step solves for it on one half of a batch and scores it on the
other half. The gradient flows through `jaxmlr.fit` into the features below, and into the ridge.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxmlr

FEATURES, BATCH, STEPS = 16, 256, 300

images, labels = load_digits(return_X_y=True)
images, targets = jnp.asarray(images / 16 - 0.5), jax.nn.one_hot(labels, 10)
images, test_images, targets, test_targets = train_test_split(images, targets, random_state=0)
optimizer = optax.adam(0.01)


def network(params, known_images, known_targets, new_images):
    """Predictions for new images, from a last layer fitted to the known ones."""
    known, new = (jnp.tanh(batch @ params["hidden"]) for batch in (known_images, new_images))
    return jaxmlr.fit(known, known_targets, fit_intercept=True, ridge=jnp.exp(params["log_ridge"])).predict(new)


def loss(params, key):
    known, new = jax.random.choice(key, len(images), (2, BATCH // 2), replace=False)
    return jnp.mean((network(params, images[known], targets[known], images[new]) - targets[new]) ** 2)


def step(carry, key):
    params, state = carry
    value, gradient = jax.value_and_grad(loss)(params, key)
    updates, state = optimizer.update(gradient, state)
    return (optax.apply_updates(params, updates), state), value


def accuracy(params):
    return float(jnp.mean(network(params, images, targets, test_images).argmax(1) == test_targets.argmax(1)))


start_key, batch_key = jax.random.split(jax.random.key(0))
start = {"hidden": jax.random.normal(start_key, (64, FEATURES)) / 8, "log_ridge": jnp.zeros(())}
(trained, _), losses = jax.lax.scan(step, (start, optimizer.init(start)), jax.random.split(batch_key, STEPS))

before, after = accuracy(start), accuracy(trained)
print(f"Unseen digits right: {before:.1%} with {FEATURES} random features, {after:.1%} with trained ones")
print(f"The ridge went from 1 to {jnp.exp(trained['log_ridge']):.2f}")

figure, axes = plt.subplots(layout="constrained")
axes.plot(losses)
axes.set(xlabel="step", ylabel="mean squared error on the held-out half", title="Training through a fit", ylim=0)
figure.savefig("least_squares_layer.png")
