"""Maximum likelihood: one optax loop, its starting values, and EM."""
