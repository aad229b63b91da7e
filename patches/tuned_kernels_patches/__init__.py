"""The built-in patches. Importing `layers` or `entrances` registers theirs, and imports no framework."""
