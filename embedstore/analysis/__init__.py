"""How good the answers are, and any other question to a store or to answers, in SQL."""
