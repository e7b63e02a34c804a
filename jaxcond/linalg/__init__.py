"""Factorisations, their batching and their derivative rules. No statistics."""
