"""Finding a model, reading its files, and giving its tensors one canonical naming."""
