"""Starts a daemon and stock guests, for the demo and the tests."""
