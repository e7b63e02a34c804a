"""Kernel values against scikit-learn and closed forms, and their derivatives at zero distance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.gaussian_process import kernels as sk

import jaxcond as jc
from jaxcond import kernels
from jaxcond.gp.solvers import choose_solver
from jaxcond.kernels.base import fourier_features, inverse_lengths
from tests.reference import assert_close, documented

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


@pytest.mark.parametrize(
    "make",
    [
        lambda: kernels.RationalQuadratic([0.7, 2], 2, alpha=0.6) + 0.5,
        lambda: kernels.DampedCosine(3, period=[1.3, 2]),
        lambda: (kernels.RBF(dims=1) + kernels.Matern52(2)) * kernels.Matern32(dims=0) * 3,
        lambda: documented("Laplace")(2.0, 0.7),
    ],
)
@pytest.mark.costly
def test_spectra_give_the_values(make, rng):
    kernel, X = make(), np.vstack([np.zeros(2), rng.normal(size=(8, 2))])
    frequencies, amplitudes = fourier_features(jax.random.key(0), kernel, (1, 100_000), X[0])
    assert_close(np.cos(X @ frequencies[0].T) @ amplitudes**2, kernel(X)[0], tolerance=0.01)


class Renamed(kernels.Matern32):
    pass


class NewProfile(Renamed):
    def profile(self, squared):
        return 2 * super().profile(squared)


class NewTable(Renamed):
    def table(self, X1, X2):
        return 2 * super().table(X1, X2)


class NewValues(Renamed):
    def evaluate(self, x1, x2):
        return 2 * super().evaluate(x1, x2)


class Grandchild(NewValues):
    pass


@pytest.mark.parametrize("kind", [Renamed, NewProfile, NewTable, NewValues, Grandchild])
def test_a_subclass_keeps_the_forms_unless_it_changes_the_values(kind):
    X, same = np.linspace(0, 1, 600)[:, None], kind is Renamed
    expected = (1 if same else 2) * kernels.Matern32()(X[:3])
    assert_close((kind()(X[:3]), kind().pair(X[0], X[1])), (expected, expected[0, 1]))
    for kernel in kind(), 2 * kind() + kernels.Matern12():
        assert isinstance(choose_solver(kernel, X), jc.solvers.StateSpace) == same
        assert (kernel.spectrum(jax.random.key(0), (1, 1), 1) is not None) == same
        assert kernel.shiftable(1) == (kind in (Renamed, NewProfile))


def test_shiftable_columns():
    inner = kernels.Sum((kernels.Linear(dims=0), kernels.Periodic(dims=1)), dims=[2, 1])
    kernel = kernels.Spherical(dims=[0, 2]) * kernels.Coregional(2) + inner + 1
    kernel += kernels.DampedCosine(dims=0) * documented("Laplace")(dims=3)
    assert kernel.shiftable(6).tolist() == [True, True, False, False, True, False]


class Holder(kernels.Kernel):
    inner: kernels.Kernel

    def evaluate(self, x1, x2):
        return self.inner.evaluate(x1, x2)


def test_evaluate_picks_the_columns_in_dims_once():
    a, b, expected = jnp.array([0.0, 0, 0]), jnp.array([5.0, 1, 9]), np.exp(-0.5)
    assert_close(kernels.RBF(dims=1).evaluate(a, b), expected)
    assert_close(kernels.RBF(dims=1).table(a[None], b[None])[0, 0], expected)
    assert_close(Holder(kernels.RBF(dims=1))(a[None], b[None])[0, 0], expected)
    nested = Holder(kernels.RBF(dims=0) * 2, dims=[1, 0])
    assert_close((nested.evaluate(a, b), nested(a[None], b[None])[0, 0]), (2 * expected,) * 2)
    for kind in NewValues, NewTable:  # they pass their columns on to `super()`
        assert_close(kind(dims=1).evaluate(a, b), 2 * kernels.Matern32()([0], [1])[0, 0])


def test_calling_an_inner_kernel_on_two_points_names_the_remedy():
    class Mistaken(Holder):
        def evaluate(self, x1, x2):
            return self.inner(x1, x2)

    with pytest.raises(ValueError, match=r"call `inner\.evaluate\(x1, x2\)`"):
        Mistaken(kernels.RBF())(np.eye(2))


def test_an_inner_kernel_s_lengths_are_measured_in_the_input_columns(rng):
    class Doubled(Holder):
        def evaluate(self, x1, x2):
            return self.inner.evaluate(*(jnp.hstack([x[0], x[1] / 100, 1]) for x in (x1, x2)))

    rates = inverse_lengths(Doubled(kernels.RBF([2, 3, 1])), jnp.asarray(rng.normal(size=(9, 3))))
    np.testing.assert_allclose(rates, [1 / 2, 1 / 300, 0], rtol=0.25)


def test_linear_measures_from_its_origin(rng):
    X = rng.normal(size=(4, 2))
    assert_close(kernels.Linear(3)(X), 3 * X @ X.T)
    assert_close(kernels.Linear(3, origin=[1, 2])(X + np.array([1, 2])), 3 * X @ X.T)
    assert jax.tree.leaves(kernels.Linear(3)) == [3]
