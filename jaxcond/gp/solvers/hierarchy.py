"""Find the rows that are close to a point on every scale, by any measure, in O(log n) steps.

The rows are dealt into levels that grow geometrically, and each hangs from the closest row of the
coarser levels. A search keeps a beam of the closest rows so far, and moves on to their children.
Rows are known by their numbers, and the number n stands for none.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxcond.linalg.rows import map_first
from jaxcond.linalg.tuning import Block

# Scores how close one point is to each of some rows. Only the order of the scores matters.
Closeness = Callable[[PyTree, Int[Array, " k"]], Float[Array, " k"]]

FIRST_LEVEL = 32
GROWTH = 4
# A search looks at this many children for each row of its beam. On average they have GROWTH − 1.
CHILDREN = 5
# The beam that finds a row's parent. Its children must cover the first level.
NARROW_BEAM = 8
# About how many numbers one row holds while that beam moves down a level.
STEP_ENTRIES = 1024


class Links(NamedTuple):
    """The rows of a level, sorted by parent. Row i's children are `rows[starts[i]:starts[i+1]]`."""

    rows: Int[Array, "*levels n"]
    starts: Int[Array, "*levels n+2"]


class Beam(NamedTuple):
    """Some rows, the closest first."""

    rows: Int[Array, "*batch width"]
    scores: Float[Array, "*batch width"]


def build(
    measures: Sequence[Closeness], points: PyTree, count: Int[Array, ""]
) -> tuple[Int[Array, " n"], list[Links]]:
    """Return each row's level, and the links by each measure, for the first `count` rows.

    The first measure decides the levels.
    """
    size = len(jax.tree.leaves(points)[0])
    depth = next(d for d in range(1, size + 1) if FIRST_LEVEL * GROWTH ** (d - 1) >= size)

    def add_level(state: tuple[Array, list[Beam]], level: Array) -> PyTree:
        levels, beams = state
        waiting = (levels == depth) & (jnp.arange(size) < count)
        room = FIRST_LEVEL * GROWTH**level - jnp.sum(levels < depth)
        chosen = _promoted(beams[0], waiting, room)
        # The rows of other levels hang from a number that no beam holds.
        links = [_linked(jnp.where(chosen, beam.rows[:, 0], size + 1)) for beam in beams]

        def descend(point: PyTree, beams: list[Beam]) -> list[Beam]:
            searches = zip(measures, beams, links, strict=True)
            return [_step(functools.partial(f, point), beam, tree)[0] for f, beam, tree in searches]

        needed = jnp.where(level < depth - 1, count, 0)
        beams = map_first(descend, (points, beams), needed, Block(STEP_ENTRIES, float))
        return (jnp.where(chosen, level, levels), beams), links

    start = jax.tree.map(lambda x: jnp.tile(x[None], (size, 1)), _top(NARROW_BEAM, size))
    state = jnp.full(size, depth, jnp.int32), [start] * len(measures)
    (levels, _), links = lax.scan(add_level, state, jnp.arange(depth, dtype=jnp.int32))
    return levels, links


def search(score: Callable[[Array], Array], links: Links, width: int) -> Int[Array, " found"]:
    """Return the `width` best rows of each level. A score of −∞ rules a row out."""
    top = _top(max(width, NARROW_BEAM), links.rows.shape[1])
    return lax.scan(functools.partial(_step, score), top, links)[1].ravel()


def _top(width: int, size: int) -> Beam:
    """Return the beam that a search starts from. The first level hangs from row 0."""
    rows = jnp.full(width, size, jnp.int32).at[0].set(0)
    return Beam(rows, jnp.full(width, -jnp.inf, jnp.float32))


def _promoted(beams: Beam, waiting: Bool[Array, " n"], room: Array) -> Bool[Array, " n"]:
    """Choose the next level: the row farthest from each parent, and then the first that wait.

    So a row that is unlike those around it reaches a coarse level, however they outnumber it.
    """
    size, parents = len(waiting), beams.rows[:, 0]
    scores, numbers = jnp.where(waiting, beams.scores[:, 0], jnp.inf), jnp.arange(size)
    lowest = waiting & (scores == jax.ops.segment_min(scores, parents, size)[parents])
    farthest = (
        numbers == jax.ops.segment_min(jnp.where(lowest, numbers, size), parents, size)[parents]
    )
    others = waiting & ~farthest
    return farthest | (others & (jnp.cumsum(others) <= room - farthest.sum()))


def _linked(parents: Int[Array, " n"]) -> Links:
    counts = jnp.zeros(len(parents) + 2, jnp.int32).at[parents + 1].add(1, mode="drop")
    return Links(jnp.argsort(parents).astype(jnp.int32), jnp.cumsum(counts, dtype=jnp.int32))


def _step(score: Callable[[Array], Array], beam: Beam, links: Links) -> tuple[Beam, Array]:
    """Return the beam one level down, and the best rows of that level."""
    size, width = len(links.rows), len(beam.rows)
    first, last = links.starts[beam.rows], links.starts[beam.rows + 1]
    # Lay the beam's families end to end, and read as many children as there are slots.
    ends, slots = jnp.cumsum(last - first), jnp.arange(CHILDREN * width, dtype=jnp.int32)
    family = jnp.searchsorted(ends, slots, side="right", method="compare_all")
    children = links.rows[(last - ends)[family] + slots]
    # XLA selects quickly only in float32.
    scores = jnp.where(slots < ends[-1], score(children).astype(jnp.float32), -jnp.inf)

    def best(rows: Array, scores: Array) -> Beam:
        scores, places = lax.top_k(scores, width)
        return Beam(jnp.where(scores > -jnp.inf, rows[places], size), scores)

    found = best(children, scores)
    return best(*jax.tree.map(jnp.append, beam, found)), found.rows
