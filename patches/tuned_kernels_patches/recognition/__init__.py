"""Recognise code by what it computes.

The `engine` stands in for a forward or a function. It knows no op: it has `reading` check the code, and `probing` run
it under `recording`. A `pattern` for each family, such as `norms`, supplies the formulas to compare with.

A method that calls its layer's children, as an MLP's forward does, goes through `composite` first. That takes
`snapshots` of the layer and finds its `wiring`, and so reduces the method to a function for the engine.
"""
