"""The checks. They use the libraries as a user would, so each one also runs with the fixes off."""
