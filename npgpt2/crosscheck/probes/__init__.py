"""Check a port from its logits on probes: checkpoints that enable a part of the model. Start at check.py."""
