"""Carries out planned moves as Nova migrations."""
