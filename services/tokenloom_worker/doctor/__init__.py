"""`tokenloom doctor MODEL`: runs a checkpoint in plain transformers, then as a worker would."""
