"""Follows sizes and tokens through the Python around a model's PyTorch calls.

Nothing here is needed for a plan to be right. A traced number that reaches other code guards its own value.
"""
