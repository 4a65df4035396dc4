"""Training: the gradients of a batch, and the AdamW optimizer."""
