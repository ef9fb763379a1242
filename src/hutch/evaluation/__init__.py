"""Comparing specs on a folder of tasks."""
