"""The embedding's backward."""
