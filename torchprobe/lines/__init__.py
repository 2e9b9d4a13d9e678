"""Which lines the time goes to: stack samples, loader workers, GPU syncs and compilations."""
