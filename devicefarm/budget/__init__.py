"""What work costs, how it is packed into runs, and the ledger."""
