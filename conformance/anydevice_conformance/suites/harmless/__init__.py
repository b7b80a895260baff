"""Programs that are right on the stock libraries must give the same values patched, and cost no more."""
