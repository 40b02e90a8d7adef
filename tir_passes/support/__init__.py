"""Errors and utilities that every package uses."""
