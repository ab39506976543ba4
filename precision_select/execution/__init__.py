"""Running a product in a precision that is already chosen."""
