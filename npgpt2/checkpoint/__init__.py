"""Loading and saving checkpoints.

`source` resolves a model's name to local files or a `hub` snapshot. `formats` finds the tensors in them, and
`weights` converts those to params. `config`, `tokenizer_files` and `lora` read the other files. `save` writes
a model, where `output_paths` allows it.
"""
