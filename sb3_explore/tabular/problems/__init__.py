"""Finite and linear MDPs, and exact planning on them. Nothing here imports an agent."""
