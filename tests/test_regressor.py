"""What scikit-learn's users expect of `GPRegressor`."""

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from sklearn.model_selection import GridSearchCV

import jaxcond as jc
from jaxcond.kernels import RBF, Coregional, Matern32
from jaxcond.sklearn import GPRegressor
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("x64_off")

RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(0, 10, (30, 1)), np.linspace(0, 10, 4)[:, None]
Y = np.sin(X[:, 0]) + RNG.normal(0, 0.1, 30)


def ours(noise=0.01):
    return GPRegressor(RBF(1.5), noise, optimize=False)


def theirs(noise=0.01):
    return GaussianProcessRegressor(sk.RBF(1.5), alpha=noise, optimizer=None)


def test_a_search_reaches_nested_parameters():
    grid = {"kernel__lengthscale": [0.01, 1.5, 100]}
    assert GridSearchCV(ours(), grid, cv=2).fit(X, Y).best_params_ == {"kernel__lengthscale": 1.5}
    model = GPRegressor(Matern32(dims=0) * Coregional(2), solver=jc.solvers.Inducing(5))
    model.set_params(kernel__parts__1__variance=3, solver__points=7)
    assert model.get_params()["kernel__parts__1__variance"].tolist() == [3, 3]
    assert model.solver.count == 7
    assert GPRegressor().set_params(kernel__variance=2).kernel.variance == 2
    with pytest.raises(ValueError, match="Invalid parameter 'kernel__width'"):
        ours().set_params(kernel__width=1)


def test_a_weight_divides_the_noise():
    weights = np.arange(30) / 10
    expected = theirs(0.01 / weights[1:]).fit(X[1:], Y[1:]).predict(NEW, return_std=True)
    model = ours().fit(X, np.where(weights > 0, Y, 1e6), weights)
    assert_close(model.predict(NEW, return_std=True), expected)
    assert_close(model.predict(NEW, True, noisy=True)[1] ** 2, expected[1] ** 2 + 0.01)


@pytest.mark.costly
def test_the_noise_is_fitted_for_a_weight_of_one(rng):
    x, weights = rng.uniform(0, 10, (250, 1)), rng.choice([1e2, 1e4], 250)
    y = np.sin(x[:, 0]) + rng.normal(0, weights**-0.5)
    assert GPRegressor(starts=1).fit(x, y, weights).model_.noise == pytest.approx(1, rel=0.25)


def test_several_outputs_and_their_samples():
    targets = np.column_stack([Y, np.cos(X[:, 0])])
    model, peer = ours().fit(X, targets), theirs().fit(X, targets)
    assert_close(model.predict(NEW, return_cov=True), peer.predict(NEW, return_cov=True))
    assert model.log_marginal_likelihood_ == pytest.approx(peer.log_marginal_likelihood_value_)
    draws = model.sample_y(NEW, 4000)
    assert draws.shape == peer.sample_y(NEW, 4000).shape
    assert_close((draws.mean(-1), draws.std(-1)), peer.predict(NEW, True), tolerance=0.05)
    assert ours().fit(X, Y).sample_y(NEW).shape == (4, 1)


def test_masked_targets_are_missing():
    y = np.ma.masked_equal(np.where(np.arange(30) < 5, -9999, Y), -9999)
    model, peer = ours().fit(X, y), theirs().fit(X[5:], Y[5:])
    assert_close(model.predict(NEW), peer.predict(NEW))
    assert model.score(X, y) == pytest.approx(peer.score(X[5:], Y[5:]))
    with pytest.raises(ValueError, match="NaN"):
        ours().fit(y[:, None], Y)


def test_no_noise_interpolates():
    assert_close(ours(0).fit(X, np.sin(X[:, 0])).predict(X), np.sin(X[:, 0]), tolerance=1e-6)
