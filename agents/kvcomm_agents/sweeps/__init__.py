"""Tasks under several policies, teams and settings: running them, and reporting on them."""
