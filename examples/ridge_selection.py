"""A ridge for each of many outputs: fill the hole in an image patch from the pixels around it.

Every colour of every missing pixel is an output. Those at the hole's edge are well determined by their
neighbours and want little shrinkage; those in the middle want much more.
"""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LogNorm
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_sample_image

import jaxmlr

PATCH, HOLE, STRIDE = 14, 10, 10

image = load_sample_image("china.jpg").astype(np.float32) / 255
patches = sliding_window_view(image, (PATCH, PATCH, 3))[::STRIDE, ::STRIDE, 0]
in_hole = np.pad(np.ones((HOLE, HOLE), bool), (PATCH - HOLE) // 2)

# Neighbouring patches resemble each other, so whole vertical strips are held out together.
strips = np.indices(patches.shape[:2])[1].ravel() // 4
x, y = (patches[:, :, pixels].reshape(len(strips), -1) for pixels in (~in_hole, in_hole))
train = strips % 3 > 0

ridges = np.logspace(-2, 3, 16)
model = jaxmlr.fit_ridge_cv(x[train], y[train], ridges, folds=strips[train] % 5, fit_intercept=True)
plain = jaxmlr.fit(x[train], y[train], fit_intercept=True)

test_error, plain_error = (float(np.mean((fit.predict(x[~train]) - y[~train]) ** 2)) for fit in (model, plain))
print(f"{train.sum()} patches, {x.shape[1]} inputs, {y.shape[1]} outputs\n{model}")
print(f"Mean squared test error: {test_error:.5f} with the chosen ridges, {plain_error:.5f} with none")

chosen = np.median(np.reshape(model.ridge, (HOLE, HOLE, 3)), axis=-1)
curves = np.reshape(model.cv_errors, (len(ridges), HOLE, HOLE, 3)).mean(-1) / train.sum()
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for at, label in ((0, "corner"), (HOLE // 2, "middle")):
    left.semilogx(ridges, curves[:, at, at], marker=".", label=f"{label} of the hole")
left.set(xlabel="ridge", ylabel="mean squared error", title="Held-out error of two pixels")
left.legend()
figure.colorbar(right.imshow(chosen, norm=LogNorm()), label="ridge")
right.set(title="The ridge chosen for each pixel", xticks=[], yticks=[])
figure.savefig("ridge_selection.png")
