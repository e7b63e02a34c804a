"""Kernel values against scikit-learn and closed forms, and their derivatives at zero distance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.gaussian_process import kernels as sk

import jaxcond as jc
from jaxcond import kernels
from tests.reference import assert_close

LENGTHS = [0.7, 1.9, 1.2]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (kernels.RBF(LENGTHS, 2), 2 * sk.RBF(LENGTHS)),
        (kernels.Matern12(LENGTHS), sk.Matern(LENGTHS, nu=0.5)),
        (kernels.Matern32(0.8) * kernels.Linear(), sk.Matern(0.8) * sk.DotProduct(0)),
        (kernels.Matern52(LENGTHS) + 3, sk.Matern(LENGTHS, nu=2.5) + 3),
        (kernels.RationalQuadratic(0.9, alpha=0.4), sk.RationalQuadratic(0.9, 0.4)),
    ],
)
def test_values_match_scikit_learn(ours, theirs, rng):
    X1, X2 = rng.normal(size=(2, 6, 3))
    assert_close(ours(X1, X2), theirs(X1, X2))


def test_closed_forms(rng):
    X = rng.uniform(0, 2, (6, 3))
    periodic = sk.ExpSineSquared(0.8, 1.3)
    assert_close(
        kernels.Periodic(0.8, period=1.3, dims=[0, 2])(X), periodic(X[:, :1]) * periodic(X[:, 2:])
    )
    assert_close(kernels.Brownian(2, dims=1)(X), 2 * np.minimum.outer(X[:, 1], X[:, 1]))
    assert_close(kernels.Spherical(2)([0], [0, 1, 2, 3]), np.array([[1, 0.3125, 0, 0]]))
    assert_close(kernels.DampedCosine(2, period=3)([0], [1]), np.array([[-np.exp(-0.5) / 2]]))
    wide = rng.normal(size=(4, 40))
    assert_close(kernels.RBF(6)(wide), sk.RBF(6)(wide))
    outputs = kernels.Coregional(2, [4, 100], [[1], [-1]])
    assert_close(outputs([[0], [1]]), np.array([[4, -10], [-10, 100]]))


@pytest.mark.parametrize(
    ("kernel", "curvature"),
    [
        (kernels.RBF(), 1),
        (kernels.Matern32(), 3),
        (kernels.Matern52(), 5 / 3),
        (kernels.RationalQuadratic(), 1),
    ],
)
def test_input_derivatives_at_zero_distance(kernel, curvature, dtype):
    x = jnp.array([0.3, -1], dtype)
    assert_close(jax.jacfwd(jax.grad(kernel.pair), 1)(x, x), curvature * np.eye(2), dtype)


def test_parameter_derivatives_at_zero_distance():
    kinds = (
        kernels.Matern12,
        kernels.Matern32,
        kernels.Matern52,
        kernels.Spherical,
        kernels.DampedCosine,
    )

    def total(lengthscale):
        return sum(kind(lengthscale) for kind in (*kinds, kernels.Periodic))(np.zeros((2, 2))).sum()

    assert jax.jit(jax.grad(total))(1.5) == 0
    assert jax.jit(jax.hessian(total))(1.5) == 0


def test_a_large_offset_costs_no_digits(x64_off):
    X = np.array([[0, 0], [1, 0], [1, 0]]) + 4e9
    assert_close(kernels.Matern12()(X)[1], np.array([np.exp(-1), 1, 1]))


def test_constrain_undoes_unconstrain():
    gp = jc.GP(kernels.RBF([1, 2], 3) + kernels.Linear(4), 0.5, -1)
    free = jc.unconstrain(gp)
    assert_close(
        (free.noise, free.mean, free.kernel.parts[1].variance), (np.log(0.5), -1, np.log(4))
    )
    assert_close(jc.constrain(free), gp)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (kernels.RBF([1, 2]), "sees 4 input column"),
        (kernels.RBF(-1), "`lengthscale` must be finite and positive"),
        (kernels.RBF(dims=4), "out of range"),
        (kernels.Spherical(), "at most three"),
        (kernels.Brownian(origin=1, dims=0), "origin"),
        (kernels.Coregional(2), "output numbers"),
    ],
)
def test_bad_kernels_are_refused(kernel, message):
    with pytest.raises(ValueError, match=message):
        kernel(np.full((2, 4), 0.5))


@pytest.mark.parametrize(
    ("kind", "extent"), [(kernels.Matern12, 3), (kernels.RBF, 3), (kernels.RBF, 1000)]
)
def test_slopes_survive_points_that_nearly_coincide(kind, extent, rng, dtype):
    X = rng.uniform(0, extent, (30, 2)).astype(dtype)
    X = np.vstack([X, np.nextafter(X, np.inf), X + 0.5])
    weights = rng.normal(size=(90, 90)).astype(dtype)
    r = np.linalg.norm(X[:, None].astype(float) - X[None], axis=-1)
    expected = np.sum(
        weights * (r * np.exp(-r) if kind is kernels.Matern12 else r**2 * np.exp(-(r**2) / 2))
    )
    slope = jax.grad(lambda length: (weights * kind(length)(X)).sum())(dtype(1))
    assert_close(slope, expected, dtype)
