"""The public classes and functions, with the checks and fallbacks behind them."""
