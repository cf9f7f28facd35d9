"""Estimators that read a table as it is, and learn their own kernel. Only a fit imports pandas."""
