"""A long run of mixed traffic against a server with every feature on. docs/failures.md describes it."""
