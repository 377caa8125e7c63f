"""The processes that one model is split between. Rank 0 is the worker, and the others follow it."""
