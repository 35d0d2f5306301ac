"""The engine: one loop that fills a batch from all the work that there is, runs it, and hands out the results."""
