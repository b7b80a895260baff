"""The redirect for remote code alone. It rewrites that code as it loads, and replaces nothing in torch."""
