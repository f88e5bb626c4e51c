"""8-bit checkpoints of transformers models. Importing a module here may import transformers."""
