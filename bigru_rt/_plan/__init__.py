"""The plan: a model as a small graph of operations on one row. Nothing here imports torch."""
