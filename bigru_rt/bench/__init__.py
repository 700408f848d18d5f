"""`python -m bigru_rt.bench`. Only the command line is public."""
