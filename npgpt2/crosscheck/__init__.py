"""Check another implementation of GPT-2, a "port", against the tensors that it dumped. Start at check.py.

read      formats.py and inputs.py read a dump, torch/ records one from a live module,
          and probes/ gets logits from any program by writing its checkpoints
align     align/ matches the port's tensors to the nodes of graph.py
compare   compare.py recomputes each node (reference.py) and measures its tolerance (tolerance.py)
diagnose  diagnose.py, explain.py and search.py inject bugs/ (rewrites.py) to reproduce each mismatch
report    report.py

kit.py writes the small model that ports run, and tokenizer/ checks a port's tokenizer.
"""
