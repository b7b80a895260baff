"""Sizes that need gigabytes. They stand apart so that a test can lower them before the table is imported."""

INT32 = 2**31
UINT32 = 2**32
SORTED_COLUMNS = 2**22
NORMALIZED_ROWS = 2**23
