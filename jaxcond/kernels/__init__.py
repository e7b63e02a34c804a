"""Covariance functions. Combine them with `+` and `*`, and pick their columns with `dims=`."""

from jaxcond.kernels.base import Constant, Kernel, Product, Sum
from jaxcond.kernels.markov import Markov
from jaxcond.kernels.nonstationary import Brownian, Coregional, Linear
from jaxcond.kernels.stationary import (
    RBF,
    DampedCosine,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RationalQuadratic,
    Spherical,
)
from jaxcond.parameters import positive

__all__ = [
    "RBF",
    "Brownian",
    "Constant",
    "Coregional",
    "DampedCosine",
    "Kernel",
    "Linear",
    "Markov",
    "Matern12",
    "Matern32",
    "Matern52",
    "Periodic",
    "Product",
    "RationalQuadratic",
    "Spherical",
    "Sum",
    "positive",
]
