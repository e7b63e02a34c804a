"""Condition a real table's rows in one batch, then fit and forecast the Mauna Loa CO2 record."""

import matplotlib.pyplot as plt
import numpy as np
import statsmodels.api as sm
from sklearn.datasets import load_diabetes

import jaxcond as jc
import jaxcond.plot
from jaxcond.kernels import RBF, Matern32, Periodic

table = load_diabetes(as_frame=True, scaled=False).frame
joint = jc.Gaussian(table.mean(), table.cov())
observed = table.columns.isin(["age", "bmi", "bp", "s5"])
rest = jc.condition(joint, observed, table.loc[:, observed])
print(f"Disease progression of {len(table)} patients, given age, bmi, bp and s5:")
print(f"  predicted {np.round(rest.mean[:5, -1])}, actual {table['target'].to_numpy()[:5]}")
print(
    f"  standard deviation {rest.variance[0, -1] ** 0.5:.1f}, down from {table['target'].std():.1f}"
)

co2 = sm.datasets.co2.load_pandas().data["co2"].resample("MS").mean()  # some months are NaN
years = co2.index.year + (co2.index.month - 0.5) / 12
kernel = RBF() + RBF() * Periodic(period=1.0) + Matern32()
fit = jc.fit(jc.GP(kernel), years, co2, fixed="period")
print(f"\nMauna Loa CO2, {co2.count()} months:\n{fit}")

post = jc.posterior(fit.model, years, co2)
forecast = jc.predict(post, [2010.0], noisy=True)
print(f"\nForecast for 2010: {forecast.mean[0]:.1f} ± {1.96 * forecast.variance[0] ** 0.5:.1f} ppm")

figure, ax = plt.subplots(figsize=(9, 3.6), layout="constrained")
jaxcond.plot.band(post, np.linspace(1958, 2020, 1500), noisy=True, ax=ax)
ax.set(xlabel="year", ylabel="CO₂ at Mauna Loa, ppm")
figure.savefig("forecast.png", dpi=110)
print("Saved forecast.png")
