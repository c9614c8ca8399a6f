"""What a model achieves, and what LAPACK shows it could. Nothing here uses the library."""

import numpy as np
import scipy.linalg

LONG = np.longdouble


def norms(a):
    return np.sqrt((a**2).sum(0)).astype(float)


class Judge:
    """One problem's samples of positive weight, centred and weighted in extended precision.

    Errors are compared as their square roots, the lengths of residuals, since roundings add to those.
    """

    def __init__(self, way, problem):
        self.way, self.ridge = way, problem.ridge or 0.0
        weights = np.ones(len(problem.x)) if problem.weights is None else problem.weights
        self.seen = weights > 0
        self.x, self.y, weights = (a[self.seen].astype(LONG) for a in (problem.x, problem.y, weights))
        self.roots, self.n = np.sqrt(weights)[:, None], self.x.shape[1]
        self.x_mean, self.y_mean = (weights @ a / weights.sum() * problem.fit_intercept for a in (self.x, self.y))
        self.u, self.v = self.roots * (self.x - self.x_mean), self.roots * (self.y - self.y_mean)
        # The ridge as n more samples.
        self.design = np.vstack([self.u, np.sqrt(LONG(self.ridge)) * np.eye(self.n)])
        self.target = np.vstack([self.v, np.zeros((self.n, self.v.shape[1]))])

    def miss(self, predictions):
        return norms(self.roots * (predictions[self.seen] - self.y))

    def penalised(self, miss, coef):
        return np.hypot(miss, self.ridge**0.5 * norms(coef.T.astype(LONG)))

    def objective(self, coef):
        """With the best intercept for these coefficients."""
        return norms(self.design @ coef.T - self.target)

    def rounding(self, coef):
        """How far rounding moves predictions: √n ε for a sum of n terms, each taken about its mean."""
        terms = np.abs(self.u) @ np.abs(coef.T) + self.roots * np.abs(self.y)
        return self.n**0.5 * self.way.eps * norms(terms)

    def clear_fit(self):
        """The best coefficients in the directions that stand far above rounding, and how many those are."""
        relative = 1e-4 if self.way.result_dtype == np.float32 else 1e-10
        offsets = norms(self.roots) * np.abs(self.x_mean).astype(float)
        noise = np.hypot(relative * norms(self.u), 64 * float(np.finfo(self.way.dtype).eps) * offsets)
        noise[noise == 0] = 1
        _, values, directions = scipy.linalg.svd((self.u / noise).astype(float), False, lapack_driver="gesvd")
        basis = directions[values > 1].T / noise[:, None]
        if not basis.size:
            return np.zeros((self.v.shape[1], self.n)), 0
        return (basis @ qr_solve(self.design @ basis, self.target, np.float64)).T, basis.shape[1]

    def exact_fit(self):
        """At full rank, by modified Gram-Schmidt on [x y], which is as stable as Householder's QR."""
        columns, n = np.c_[self.design, self.target].T.copy(), self.n
        triangle = np.zeros((n, len(columns)), LONG)
        for j in range(n):
            triangle[j, j + 1 :] = columns[j + 1 :] @ columns[j] / (columns[j] @ columns[j])
            columns[j + 1 :] -= triangle[j, j + 1 :, None] * columns[j]
        coef = triangle[:, n:]
        for j in reversed(range(n)):
            coef[j] -= triangle[j, j + 1 : n] @ coef[j + 1 :]
        return coef.T

    def distance(self, coef, exact):
        """In units that give each column length one, as QR's error does not depend on the caller's."""
        return norms(((coef - exact) * norms(self.design)).T)

    def qr_distance(self, exact):
        """The error of LAPACK's QR. One run may be lucky, so take the worst of several units and orders."""

        def run(order, units):
            coef = qr_solve(self.design[order] * units, self.target[order], self.way.qr_dtype).T * units.astype(LONG)
            return self.distance(coef, exact)

        random, d = np.random.default_rng(0), len(self.design)
        orders = [np.arange(d)] * 4 + [random.permutation(d) for _ in range(4)]
        return np.max([run(order, random.uniform(1, 2, self.n)) for order in orders], 0)


def qr_solve(design, target, dtype):
    sizes = 2.0 ** np.round(np.log2(norms(design)))
    q, r = scipy.linalg.qr((design / sizes).astype(dtype), mode="economic")
    return scipy.linalg.solve_triangular(r, q.T @ target.astype(dtype)) / sizes[:, None]


def assert_at_most(got, limit, what):
    assert (got <= limit).all(), f"{what}: {got} exceeds {limit}"


def assert_minimises(judge, coef, predictions=None, excused=False, slack=0):
    """No worse than the clear fit, to 3% of the error and the rounding of that fit's own predictions.

    The smallest of tied solutions may have larger terms, and a tie holds only to 16 of their roundings, not √n.
    That may cost up to 16 √ε of y's length, beyond which the fit must come first.
    """
    clear = judge.clear_fit()[0]
    of_ties = np.minimum(16 / judge.n**0.5 * judge.rounding(coef), 16 * judge.way.eps**0.5 * norms(judge.v))
    limit = np.where(excused, np.inf, 1.03**0.5 * judge.objective(clear) + judge.rounding(clear) + of_ties + slack)
    assert_at_most(judge.objective(coef), limit, "the coefficients' residual")
    if predictions is not None:
        assert_at_most(judge.penalised(judge.miss(predictions), coef), limit, "the predictions' residual")
