"""Remembers the events of resumable generations, so that a reconnection is quick."""
