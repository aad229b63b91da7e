"""The work around the products of a mixture of experts: tokens are spread into rows, and rows combined into tokens.

Each token has `top_k` slots, and each slot one row. The rows are sorted by expert, and a slot's place is the index of
its row. A slot whose expert is not on this rank has a row after all the others, and the place `~index`. Such a row is
written as zeros and never read, since the grouped products leave it uninitialised.
"""
