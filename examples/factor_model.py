"""A factor model with gaps and t-values: how closely does each country's fertility follow the world's?

Each country's yearly change is regressed on two factors. Some records have gaps, each in different years;
a weight of zero removes a missing year for that country alone, so one call fits them all.
"""

import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import fertility

import jaxmlr

births = fertility.load_pandas().data.set_index("Country Name").loc[:, "1960":"2011"].T  # years × countries
changes = births.diff().iloc[1:].dropna(axis="columns", thresh=10)

# The factors: the mean change, and how the countries that began high moved against those that began low.
start = births[changes.columns].bfill().iloc[0]
high, low = changes.loc[:, start > start.median()], changes.loc[:, start <= start.median()]
factors = np.column_stack([changes.mean(axis="columns"), high.mean(axis="columns") - low.mean(axis="columns")])

known = changes.notna()
model = jaxmlr.infer(factors, changes, weights=known, fit_intercept=True)

# These t-values take the years as independent. Fertility drifts slowly, so they overstate the evidence.
loadings, t_values, has_gaps = np.asarray(model.coef), np.asarray(model.t_values), ~known.all().to_numpy()
print(f"{known.shape[1]} countries, {has_gaps.sum()} of them with gaps\n{model}")
for country in ("Brazil", "France", "Kenya", "Singapore"):
    k = changes.columns.get_loc(country)
    print(f"{country:>10}: {known[country].sum()} years, world loading {loadings[k, 0]:5.2f}, t = {t_values[k, 0]:.1f}")

figure, axes = plt.subplots(layout="constrained")
axes.axhspan(-2, 2, color="0.9", label="|t| < 2")
for chosen, label in ((~has_gaps, "complete record"), (has_gaps, "record with gaps")):
    axes.scatter(loadings[chosen, 0], t_values[chosen, 0], s=16, label=label)
axes.set(xlabel="loading on the world factor", ylabel="t-value", title="Yearly change in fertility, by country")
axes.legend()
figure.savefig("factor_model.png")
