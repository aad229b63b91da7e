"""The registry, which alone changes other people's modules, and its import hooks."""
