"""Conditioning, densities and imputation: each formula once, for every form of covariance."""
