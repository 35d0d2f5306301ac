"""What runs a model: the interface, and its implementation on transformers."""
