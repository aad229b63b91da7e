"""Which config each key runs with: defaults, candidates, timing, the table and the freeze."""
