"""Matrix products at full precision, which is not the default on GPUs and TPUs."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcond.linalg.tuning import MIN_LANE_ROWS

# Up to this inner size, fused multiply-adds beat one library call for each matrix.
MAX_UNROLLED_INNER = 8

einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def aligned(*arrays: Array) -> list[Array]:
    """Give the arrays one rank by prepending axes of length one."""
    rank = max(array.ndim for array in arrays)
    return [lax.expand_dims(array, tuple(range(rank - array.ndim))) for array in arrays]


def matmul(a: Float[Array, "*#batch i j"], b: Float[Array, "*#batch j k"]) -> Array:
    """Return `a @ b`."""
    inner = a.shape[-1]
    matrices = b.size // max(1, inner * b.shape[-1])
    # `jax.vmap` hides its axis, so tiny matrices are unrolled even if they seem to be few.
    tiny = max(a.shape[-2], b.shape[-1]) <= MAX_UNROLLED_INNER
    if 0 < inner <= MAX_UNROLLED_INNER and (tiny or matrices >= MIN_LANE_ROWS):
        a, b = aligned(a, b)
        terms = (a[..., :, j, None] * b[..., None, j, :] for j in range(inner))
        return functools.reduce(jnp.add, terms)
    return einsum("...ij,...jk->...ik", a, b)


def matvec(matrix: Float[Array, "*#batch i j"], vector: Float[Array, "*#batch j"]) -> Array:
    """Return `matrix @ vector`. A matrix shared by the batch takes a single product."""
    return matmul(vector[..., None, :], matrix.mT)[..., 0, :]


def symmetrize(matrix: Float[Array, "*batch n n"]) -> Array:
    """Return the symmetric part."""
    return (matrix + matrix.mT) / 2


def diagonal(matrix: Float[Array, "*batch n n"]) -> Float[Array, "*batch n"]:
    """Return the diagonal, as a strided slice that fuses with its neighbours."""
    size = matrix.shape[-1]
    flat = matrix.reshape(*matrix.shape[:-2], size * size)
    return lax.slice_in_dim(flat, 0, size * size, size + 1, axis=-1)


def diagonal_matrix(entries: Float[Array, "*batch n"]) -> Float[Array, "*batch n n"]:
    """Return the matrix with this diagonal."""
    return jnp.where(jnp.eye(entries.shape[-1], dtype=bool), entries[..., None], 0)


def upper_half(symmetric: Float[Array, "*batch n n"]) -> Array:
    """Return the upper triangle U for which U + Uᵀ is the matrix."""
    return (jnp.triu(symmetric) + jnp.triu(symmetric, 1)) / 2


def pad_with_identity(matrix: Array, keep: Array) -> Array:
    """Replace the rows and columns outside the mask `keep` by those of the identity."""
    identity = jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    return jnp.where(keep[..., :, None] & keep[..., None, :], matrix, identity)


@jax.custom_jvp
def gram_of(rows: Float[Array, "n k"]) -> Float[Array, "k k"]:
    """Return rowsᵀ rows. Symmetry halves the products in its derivative."""
    sharding = jax.typeof(rows).sharding
    summed = sharding.update(spec=jax.P()) if sharding.mesh.explicit_axes else None
    return einsum("ni,nj->ij", rows, rows, out_sharding=summed)


gram_of.defjvps(lambda change, _, rows: 2 * symmetrize(einsum("ni,nj->ij", change, rows)))
