"""Bags of embeddings, from one table or many, with a fused optimizer."""
