"""Continuing prompts: greedily, by sampling, or by beam search."""
