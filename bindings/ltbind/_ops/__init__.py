"""The operators that `ltbind` exports."""
