"""Rules, decisions, transactions and storage, tested on real servers."""
