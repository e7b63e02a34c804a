"""One block elimination for a flat batch: a fast path, and a careful one for rows in doubt."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcond.branching import nan_where
from jaxcond.linalg.factor import Factorization
from jaxcond.linalg.indices import Blocks, blocks_of
from jaxcond.linalg.lanes import Lanes, Threads
from jaxcond.linalg.lapack import Lapack
from jaxcond.linalg.pivoted import Pivoted, Rounding
from jaxcond.linalg.products import diagonal, symmetrize
from jaxcond.linalg.rows import redo_rows
from jaxcond.linalg.tolerances import epsilon, negative_tolerance, rank_tolerance
from jaxcond.linalg.tuning import MIN_LANE_ROWS, careful_rows, tuning
from jaxcond.linalg.validity import Fault, inspect

Results = dict[str, Array]

# The results that depend on the residual; the others depend on the matrix alone.
PER_RESIDUAL = frozenset({"quadratic", "shift", "weights", "contradictory"})
# Without pivoting, the error in a pivot is about ε over the smallest other pivot.
DOUBT_FACTOR = 256


class Request(NamedTuple):
    """The static arguments of an elimination."""

    wanted: frozenset[str]
    assume_definite: bool = False
    flag_doubt: bool = False


def no_faults(rank: Array, per_residual: Array) -> Results:
    """Return the status of an elimination that went well, with a flag for each `per_residual`."""
    return {
        "rank": rank.astype(jnp.int32),
        "fault": jnp.zeros_like(rank, jnp.int8),
        "contradictory": jnp.zeros_like(per_residual, bool),
    }


def eliminate_rows(
    request: Request,
    matrix: Float[Array, "rows d d"],
    residual: Float[Array, "rows vectors k"],
    centre: Float[Array, "#rows #vectors k"],
    blocks: Blocks,
) -> Results:
    """Compute what `elimination.eliminate` describes."""
    wanted, (rows, vectors, count), size = request.wanted, residual.shape, matrix.shape[-1]
    method = _method(rows, count, size + vectors, wanted)
    fast = functools.partial(_fast, method, request)
    results, doubtful = method.map(fast, blocks, matrix, residual)
    if request.assume_definite:
        return results
    results |= no_faults(jnp.full(rows, count), residual.sum(-1))
    if request.flag_doubt:
        return results | {"fault": doubtful.astype(jnp.int8) * jnp.int8(Fault.DOUBTFUL)}
    careful = functools.partial(_careful, wanted, blocks)
    chunk = careful_rows(size, matrix.dtype)
    return redo_rows(careful, (matrix, residual, centre), results, doubtful, chunk)


def _method(rows: int, pivots: int, width: int, wanted: frozenset[str]) -> type[Lanes | Lapack]:
    limit = tuning().max_lane_pivots
    if wanted & {"inverse", "inverse_root", "gain"}:  # these unroll to half as much code again
        limit = limit * 4 // 5
    fits = 0 < pivots <= limit and width <= 3 * limit
    if not fits or rows < MIN_LANE_ROWS:
        return Lapack
    return Threads if pivots * width**2 <= tuning().max_thread_work else Lanes


def _formulas(
    factor: Factorization, wanted: frozenset[str], blocks: list[Array], residual: Array
) -> Results:
    """Return the wanted results, in the layout of the factor of the first block."""
    cross, whitened = factor.whiten(blocks[1]), factor.whiten(residual)
    formulas = {
        "log_determinant": factor.log_determinant,
        "quadratic": lambda: factor.squared_norms(whitened),
        "shift": lambda: factor.gram(whitened, cross),
        "schur": lambda: blocks[2] - factor.gram(cross, cross),
        "explained": lambda: factor.squared_norms(cross),
        "weights": lambda: factor.finish(whitened),
        "gain": lambda: factor.finish(cross),
        "inverse": factor.inverse,
        "root": factor.root,
        "inverse_root": factor.inverse_root,
    }
    return {name: formulas[name]() for name in sorted(wanted)}


def _fast(
    method: type[Lanes | Lapack], request: Request, split: Blocks, matrix: Array, residual: Array
) -> tuple[Results, Bool[Array, " rows"] | None]:
    """Return the results without pivoting, and the rows for which they are in doubt."""
    (pivots, rest), wanted = split, request.wanted
    if request.assume_definite:
        blocks = blocks_of(matrix, split, method.axis)
        return _formulas(method(blocks[0]), wanted, blocks, residual), None
    blocks, valid = method.symmetric_blocks(matrix, split)
    factor = method(blocks[0])
    if len(rest) and "schur" not in wanted:
        wanted |= {"explained"}
    results, shares = _formulas(factor, wanted, blocks, residual), factor.shares()
    least = method.smallest(shares)
    second = method.smallest(jnp.where(shares > least, shares, 1))
    safe = least * second > DOUBT_FACTOR * epsilon(matrix.dtype)
    safe &= least > 4 * rank_tolerance(len(pivots), matrix.dtype)
    if len(rest):
        # A Schur complement that has mostly cancelled is too rough to be factored in turn.
        prior = rest.take(method.diagonal(matrix), method.axis)
        if "schur" in wanted:
            left = method.diagonal(results["schur"])
        else:
            left = prior - results.pop("explained")
        left = method.smallest(left / abs(prior))
        safe &= left * jnp.sqrt(least) > negative_tolerance(matrix.dtype)
        if "schur" in wanted and len(rest) > 1:
            valid &= method.looks_valid(results["schur"])
    return results, ~(safe.reshape(-1) & valid)


@functools.partial(jax.jit, static_argnums=0)
def _careful(
    wanted: frozenset[str], split: Blocks, matrix: Array, residual: Array, centre: Array
) -> Results:
    blocks, has_rest = blocks_of(symmetrize(matrix), split, Pivoted.axis), len(split[1]) > 0
    factor = Pivoted(blocks[0])
    results = _formulas(
        factor, wanted | {"schur", "gain"} if has_rest else wanted, blocks, residual
    )
    semidefinite = factor.semidefinite
    if "root" in wanted:
        results["root"], results["inverse_root"] = factor.triangular()
    if has_rest:
        gain = results["gain"] * factor.scale[:, None, :]
        schur = Pivoted(results["schur"], Rounding.of(diagonal(blocks[2]), gain))
        results["schur"], semidefinite = schur.matrix(), semidefinite & schur.semidefinite
    fault = inspect(matrix, semidefinite)
    # A dropped coordinate must not hide a NaN in its residual.
    spoilt = (fault > 0)[:, None] | ~jnp.isfinite(residual).all(-1)
    contradictory = factor.contradicts(residual, centre) & ~spoilt
    checked = {"fault": fault, "rank": factor.rank, "contradictory": contradictory}
    for name in sorted(wanted):
        bad = spoilt if name in PER_RESIDUAL else fault > 0
        checked[name] = nan_where(bad, results[name], results[name].ndim - bad.ndim)
    return checked
