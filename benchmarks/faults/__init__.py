"""What happens to streams when processes die."""
