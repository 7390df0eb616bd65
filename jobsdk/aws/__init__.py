"""Plumbing for AWS: clients, S3, the account and its secrets."""
