"""The source patches that we offer upstream, and branches made from them. Imports none of the libraries."""
