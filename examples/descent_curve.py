"""Gradient descent against the closed form, on ten correlated measurements of diabetes patients.

Every method heads for the minimum that `jaxmlr.fit` finds at once. The correlations make a narrow valley, which
plain descent crawls along and conjugate gradients cross in about one step for each input.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_diabetes

import jaxmlr

jax.config.update("jax_enable_x64", True)  # in float32 the curves would end at 1e-7

x, y = load_diabetes(return_X_y=True)
y = y - y.mean()  # x is centred already, so no intercept is needed
closed_form = jaxmlr.fit(x, y)

rate = 1 / (2 * np.linalg.norm(x, 2) ** 2)  # the inverse of the error's greatest curvature
optimizers = {
    "plain descent": optax.sgd(rate),
    "momentum": optax.sgd(rate, momentum=0.9),
    "conjugate gradients (the default)": None,
}
descents = {name: jaxmlr.fit_descent(x, y, optimizer=optimizer) for name, optimizer in optimizers.items()}

print(f"closed form: error {closed_form.total_error:.6f}")
figure, axes = plt.subplots(layout="constrained")
for name, descent in descents.items():
    print(f"{name}: error {descent.total_error:.6f} after {descent.steps} steps")
    excess = descent.history[: descent.steps + 1] / closed_form.total_error - 1
    axes.semilogy(np.maximum(excess, 1e-16), label=name)
axes.set_xscale("symlog", linthresh=1, linscale=0.3)
axes.set(xlabel="step", ylabel="error above the closed form's, as a share of it", xlim=0, ylim=(1e-14, 10))
axes.set_title("Three ways down to the same minimum")
axes.legend()
figure.savefig("descent_curve.png")
