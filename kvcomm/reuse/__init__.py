"""Deciding what to reuse: the policy interface, the planner and learned state. It knows no back end."""
