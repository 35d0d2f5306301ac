"""The fused pass for CPUs: the common decoder block in C, compiled for this machine when it is first needed."""
