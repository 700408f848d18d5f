"""Turns a user's PyTorch code into a plan, by recording it and checking the result against it."""
