"""Live signals: `Streamer` and `Stream`, and what `Forward.chunked()` shares with them."""
