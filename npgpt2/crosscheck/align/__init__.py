"""Match a port's tensors to the nodes of the graph: by name if they have a node's, or else by value.

Start at `matching.align`. layouts.py lists the ways to read a tensor, beam.py searches the forward pass,
and alignment.py holds the result.
"""
