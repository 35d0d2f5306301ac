"""Reading users' files. Every mistake in one is an `InvalidRequest` that names the file and the line."""
