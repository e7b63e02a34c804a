"""Solve with F Fᵀ + diag(d) through its r × r capacitance matrix, in time linear in its size."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcond.branching import largest
from jaxcond.linalg.batching import with_batch_rank
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.pivoted import range_slack
from jaxcond.linalg.products import diagonal, diagonal_matrix, einsum, matmul, matvec
from jaxcond.linalg.roots import triangular_root
from jaxcond.linalg.tolerances import epsilon, rank_tolerance

# The fraction of the dtype's digits that the capacitance may cost before the slower route is taken.
MAX_DIGITS_LOST = 0.25


class Woodbury(NamedTuple):
    """Results as for `eliminate`, and the law of z where the residual is F z + noise."""

    log_determinant: Array
    rank: Array
    quadratic: Array
    contradictory: Array
    mean: Float[Array, "*batch r"]
    root: Float[Array, "*#batch r r"]  # of the covariance of z


def woodbury(
    factor: Float[Array, "*#batch d r"],
    noise: Float[Array, "*#batch d"],
    mask: Bool[Array, "*#batch d"],
    residual: Float[Array, "*#batch d"],
    centre: Float[Array, "*#batch d"],
) -> Woodbury:
    """Eliminate the coordinates in `mask`. The residual must be zero outside it."""
    own = max(factor.ndim - 2, noise.ndim - 1, mask.ndim - 1)
    rank = max(own, residual.ndim - 1)
    factor = with_batch_rank(factor, 2, rank)
    noise, mask, residual = (with_batch_rank(x, 1, rank) for x in (noise, mask, residual))
    soft = mask & (noise > 0)
    capacitance = _capacitance(factor, noise, soft)
    frozen = lax.stop_gradient(capacitance)
    shares = diagonal(eliminate(frozen, ["root"], assume_definite=True)["root"]) ** 2 / diagonal(
        frozen
    )
    # A few coordinates with little or no noise swamp the identity in the capacitance.
    stiff = ~jnp.all(shares > epsilon(noise.dtype) ** MAX_DIGITS_LOST, -1) | jnp.any(
        mask & ~soft, -1
    )
    results = lax.cond(
        largest(stiff),
        lambda: _in_two_stages(factor, noise, mask, residual, centre),
        lambda: _solve(factor, noise, soft, residual, capacitance),
    )
    return results._replace(root=with_batch_rank(results.root, 2, own))


def _weights(noise: Array, soft: Array) -> Array:
    return jnp.where(soft, 1 / jnp.where(soft, noise, 1), 0)


def _capacitance(factor: Array, noise: Array, soft: Array) -> Array:
    weights, size = _weights(noise, soft), factor.shape[-1]
    if weights.size * size > factor.size * size**2:  # many masks share one factor
        gram = einsum("...d,...dij->...ij", weights, factor[..., :, None] * factor[..., None, :])
    else:
        gram = matmul((factor * weights[..., None]).mT, factor)
    return gram + with_batch_rank(jnp.eye(size, dtype=gram.dtype), 2, gram.ndim - 2)


def _solve(
    factor: Array, noise: Array, soft: Array, residual: Array, capacitance: Array
) -> Woodbury:
    weights = _weights(noise, soft)
    wanted = ["log_determinant", "weights", "inverse_root"]
    results = eliminate(
        capacitance, wanted, matvec(factor.mT, weights * residual), assume_definite=True
    )
    mean = results["weights"]
    # A sum of squares, where the usual difference of two quadratic forms would cancel.
    quadratic = jnp.sum(weights * (residual - matvec(factor, mean)) ** 2, -1) + jnp.sum(mean**2, -1)
    log_determinant = results["log_determinant"] + jnp.sum(jnp.log(jnp.where(soft, noise, 1)), -1)
    rank = jnp.broadcast_to(jnp.sum(soft, -1, dtype=jnp.int32), log_determinant.shape)
    return Woodbury(log_determinant, rank, quadratic, quadratic < 0, mean, results["inverse_root"])


def _in_two_stages(
    factor: Array, noise: Array, mask: Array, residual: Array, centre: Array
) -> Woodbury:
    """Leave the r stiffest independent coordinates out of the capacitance, and add them after."""
    size = factor.shape[-1]
    picks = _stiffest(*lax.stop_gradient((factor, noise, mask)))  # one-hot rows, or zeros
    picked, unused = picks.sum(-2) > 0, 1 - picks.sum(-1)
    soft, exact = mask & ~picked & (noise > 0), mask & ~picked & (noise == 0)
    first = _solve(factor, noise, soft, residual, _capacitance(factor, noise, soft))

    rows, variance = matmul(picks, factor), matvec(picks, noise) + unused
    loading = matmul(rows, first.root)
    second = eliminate(
        matmul(loading, loading.mT) + diagonal_matrix(variance),
        ["log_determinant", "quadratic", "weights", "root", "inverse_root"],
        matvec(picks, residual) - matvec(rows, first.mean),
        assume_definite=True,
    )
    mean = first.mean + matvec(first.root, matvec(loading.mT, second["weights"]))
    # Andrews's square-root update, which subtracts no covariances.
    deviation = jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)
    lower = second["root"] + diagonal_matrix(deviation)
    damped = lax.linalg.triangular_solve(lower, loading, left_side=True, lower=True)
    root = first.root - matmul(
        first.root, matmul(loading.mT, matmul(second["inverse_root"], damped))
    )

    # The other noise-free coordinates are copies, which stretch the support and must agree.
    gram = eliminate(
        matmul(rows, rows.mT) + diagonal_matrix(unused), ["inverse"], assume_definite=True
    )
    copies = matmul(jnp.where(exact[..., None], factor, 0), matmul(rows.mT, gram["inverse"]))
    stretch = matmul(copies.mT, copies) + diagonal_matrix(jnp.ones_like(unused))
    log_stretch = eliminate(stretch, ["log_determinant"], assume_definite=True)["log_determinant"]
    scale = jnp.linalg.norm(lax.stop_gradient(factor), axis=-1)
    stray = abs(residual - matvec(factor, mean)) > range_slack(scale, residual, centre, size)
    return Woodbury(
        first.log_determinant + second["log_determinant"] + log_stretch,
        first.rank + jnp.sum(picked, -1, dtype=jnp.int32),
        first.quadratic + second["quadratic"],
        jnp.any(exact & stray, -1),
        mean,
        _upper_triangular(root),
    )


def _upper_triangular(root: Array) -> Array:
    """Turn a root into the one that `_solve` gives, so that samples do not depend on the route."""
    flipped, rounding = root[..., ::-1, :], rank_tolerance(root.shape[-1], root.dtype)
    nothing, norms = jnp.zeros_like(root), jnp.linalg.norm(lax.stop_gradient(flipped), axis=-1)
    return triangular_root(flipped, nothing, nothing[..., :0], rounding * norms)[..., ::-1, ::-1]


def _stiffest(factor: Array, noise: Array, mask: Array) -> Float[Array, "*batch r d"]:
    """Pick rows greedily, by the signal-to-noise ratio that earlier picks leave them."""
    *_, count, size = factor.shape
    floor = noise + epsilon(noise.dtype) * jnp.sum(factor**2, -1)
    rows = factor * jnp.sqrt(_weights(floor, mask & (floor > 0)))[..., None]

    def pick(rows: Array, _: None) -> tuple[Array, Array]:
        ratios = jnp.sum(rows**2, -1)
        best = ratios.max(-1, keepdims=True)
        choice = jnp.where(best > 1, jax.nn.one_hot(ratios.argmax(-1), count, dtype=rows.dtype), 0)
        direction = matvec(rows.mT, choice) / jnp.sqrt(jnp.maximum(best, 1))
        return rows - matvec(rows, direction)[..., None] * direction[..., None, :], choice

    if not math.prod(rows.shape):
        return rows.mT
    return jnp.moveaxis(lax.scan(pick, rows, length=size)[1], 0, -2)
