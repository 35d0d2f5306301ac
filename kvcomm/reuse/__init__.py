"""What is learned for each route from calls that were computed exactly."""
