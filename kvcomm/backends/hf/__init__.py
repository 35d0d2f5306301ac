"""Everything that touches transformers: loading, the layout probe, forward passes and sampling."""
