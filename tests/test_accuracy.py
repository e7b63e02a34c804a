"""Every internal path is within a factor of LAPACK's error, judged by mpmath."""

import numpy as np
import pytest

from bench import accuracy
from tests.reference import slow


@pytest.mark.parametrize("path", [slow(p) if "few" in p else p for p in accuracy.PATHS])
@pytest.mark.costly
def test_error_is_near_lapack_s(path, dtype):
    for condition in accuracy.CONDITIONS[dtype]:
        ours, lapack = accuracy.errors(path, condition, dtype)
        assert np.all(ours <= accuracy.MAX_RATIO * lapack), condition
