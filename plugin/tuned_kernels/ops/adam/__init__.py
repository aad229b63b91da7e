"""The step of Adam and AdamW over many tensors, for the patch of `torch.optim`. It has no public function."""
