"""Gaussian processes: models, likelihoods and posteriors, over interchangeable solvers."""
