"""Everything between a caller and a core: conversion, precision, padding, jit, raising or NaN."""

from jaxcond.boundary.module import Module, Stored, storable
from jaxcond.boundary.public import public
from jaxcond.boundary.status import OK, Checked, Status, check, is_eager, is_traced

__all__ = [
    "OK",
    "Checked",
    "Module",
    "Status",
    "Stored",
    "check",
    "is_eager",
    "is_traced",
    "public",
    "storable",
]
