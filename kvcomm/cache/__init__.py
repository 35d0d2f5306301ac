"""KV in the engine's memory: its layout and rotation, stored segments, their budget, and the buffers of calls."""
