"""Following non-finite values op by op, from their birth to the failure."""
