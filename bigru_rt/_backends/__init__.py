"""The engines that run a plan. `interface.py` is what they have in common."""
