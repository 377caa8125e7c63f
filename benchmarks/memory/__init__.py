"""How long a worker takes to start, and how much memory it holds."""
