"""What `serve` is to run: its flags, variables and config file, made into a plan."""
