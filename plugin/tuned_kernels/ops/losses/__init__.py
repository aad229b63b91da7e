"""Cross-entropy, of stored logits or fused with the output layer."""
