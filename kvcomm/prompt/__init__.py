"""Messages, templates, tokens, and the indexes that find stored tokens again. No tensors."""
