"""The embedding's Triton source."""
