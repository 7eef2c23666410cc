"""Turns the stored tables into pictures, verdicts and the tables of the manual."""
