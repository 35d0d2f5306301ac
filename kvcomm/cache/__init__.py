"""KV tensors: their layout, their rotation, stored segments, and the assembly of a call's buffer."""
