"""One block elimination for a flat batch: a fast path, and a careful one for rows in doubt."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcond.errors import poison
from jaxcond.linalg.indices import Indices, blocks_of
from jaxcond.linalg.lanes import Lanes
from jaxcond.linalg.lapack import Lapack
from jaxcond.linalg.pivoted import Pivoted
from jaxcond.linalg.products import diagonal, symmetrize
from jaxcond.linalg.rows import redo_rows
from jaxcond.linalg.tolerances import epsilon, negative_tolerance, rank_tolerance
from jaxcond.linalg.tuning import MIN_LANE_ROWS, careful_rows, tuning
from jaxcond.linalg.validity import Fault, inspect, semidefinite_part

Results = dict[str, Array]
# What to do about a matrix in doubt: assume that there is none, only flag it, or deal with it.
Trust = Literal["trust", "hope", "check"]

# The results that depend on the residual; the others depend on the matrix alone.
PER_RESIDUAL = frozenset({"quadratic", "shift", "weights", "contradictory"})
# Without pivoting, the error in a pivot is about ε over the smallest other pivot.
DOUBT_FACTOR = 256


def eliminate_rows(
    matrix: Float[Array, "rows d d"],
    residual: Float[Array, "#rows vectors k"],
    centre: Float[Array, "#rows #vectors k"],
    pivots: Indices,
    rest: Indices,
    wanted: frozenset[str],
    trust: Trust,
) -> Results:
    """Compute what `elimination.eliminate` describes."""
    rows, vectors = len(matrix), residual.shape[1]
    size, trusted = matrix.shape[-1], trust == "trust"
    method = _method(rows, len(pivots), size + vectors, wanted)
    fast = functools.partial(_fast, method, wanted, trusted)
    residual = jnp.broadcast_to(residual, (rows, *residual.shape[1:]))
    results, doubtful = method.map(fast, (pivots, rest), matrix, residual)
    if trusted:
        return results
    results["fault"] = jnp.zeros(rows, jnp.int8)
    results["rank"] = jnp.full(rows, len(pivots), jnp.int32)
    results["contradictory"] = jnp.zeros((rows, vectors), bool)
    if trust == "hope":
        return results | {"fault": doubtful * jnp.int8(Fault.DOUBTFUL)}
    careful = functools.partial(_careful, pivots, rest, wanted)
    return redo_rows(careful, (matrix, residual, centre), results, doubtful, careful_rows(size))


def _method(rows: int, pivots: int, width: int, wanted: frozenset[str]) -> type[Lanes | Lapack]:
    limit = tuning().max_lane_pivots
    if wanted & {"inverse", "inverse_root", "gain"}:  # these unroll to half as much code again
        limit = limit * 4 // 5
    fits = 0 < pivots <= limit and width <= 3 * limit
    return Lanes if fits and rows >= MIN_LANE_ROWS else Lapack


def _formulas(
    method: Any, wanted: frozenset[str], blocks: Any, residual: Array
) -> tuple[Results, Any]:
    """Return the wanted results in the method's layout, and the factor behind them."""
    factor = method(blocks[0], [blocks[1], residual])
    cross, whitened = factor.whitened
    formulas = {
        "log_determinant": factor.log_determinant,
        "quadratic": lambda: method.squared_norms(whitened),
        "shift": lambda: method.gram(whitened, cross),
        "schur": lambda: blocks[2] - method.gram(cross, cross),
        "weights": lambda: factor.finish(whitened),
        "gain": lambda: factor.finish(cross),
        "inverse": factor.inverse,
        "root": factor.root,
        "inverse_root": factor.inverse_root,
    }
    return {name: formulas[name]() for name in sorted(wanted)}, factor


def _fast(
    method: Any,
    wanted: frozenset[str],
    trusted: bool,
    coordinates: tuple[Indices, Indices],
    matrix: Array,
    residual: Array,
) -> tuple[Results, Bool[Array, " rows"] | None]:
    pivots, rest = coordinates
    if trusted:
        blocks = blocks_of(matrix, pivots, rest, method.axis)
        return _formulas(method, wanted, blocks, residual)[0], None
    blocks, symmetric = method.symmetric_blocks(matrix, pivots, rest)
    results, factor = _formulas(method, wanted, blocks, residual)
    variance = method.diagonal(matrix)
    shares = factor.pivots() ** 2 / pivots.take(variance, method.axis)
    least = method.smallest(shares)
    second = method.smallest(jnp.where(shares > least, shares, 1))
    safe = least * second > DOUBT_FACTOR * epsilon(matrix.dtype)
    safe &= least > 4 * rank_tolerance(len(pivots), matrix.dtype)
    if len(rest):
        # A Schur complement that has mostly cancelled is too rough to be factored in turn.
        prior = rest.take(variance, method.axis)
        if "schur" in wanted:
            left = method.diagonal(results["schur"])
        else:
            left = prior - method.squared_norms(factor.whitened[0])
        left = method.smallest(left / abs(prior))
        safe &= left * jnp.sqrt(least) > negative_tolerance(matrix.dtype)
    return results, ~(safe.reshape(-1) & symmetric)


@functools.partial(jax.jit, static_argnums=2)
def _careful(
    pivots: Indices,
    rest: Indices,
    wanted: frozenset[str],
    matrix: Array,
    residual: Array,
    centre: Array,
) -> Results:
    blocks = blocks_of(symmetrize(matrix), pivots, rest, Pivoted.axis)
    results, factor = _formulas(Pivoted, wanted, blocks, residual)
    semidefinite = factor.semidefinite
    if "root" in wanted:
        triangular = dict(zip(("root", "inverse_root"), factor.triangular(), strict=True))
        results |= {name: triangular[name] for name in wanted & triangular.keys()}
    if len(rest):
        cross = factor.whitened[0]
        schur = blocks[2] - Pivoted.gram(cross, cross)
        schur, repaired = semidefinite_part(schur, rest.take(diagonal(matrix)))
        semidefinite &= repaired
        results |= {"schur": schur} if "schur" in wanted else {}
    fault = inspect(matrix, semidefinite)
    # A dropped coordinate must not hide a NaN in its residual.
    spoilt = (fault > 0)[:, None] | ~jnp.isfinite(residual).all(-1)
    for name, value in results.items():
        bad = spoilt if name in PER_RESIDUAL else fault > 0
        results[name] = poison(value, bad, value.ndim - bad.ndim)
    contradictory = factor.contradicts(residual, centre) & ~spoilt
    return results | {"fault": fault, "rank": factor.rank, "contradictory": contradictory}
