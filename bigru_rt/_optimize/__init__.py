"""`optimize`: a function's own calls and results, only faster."""
