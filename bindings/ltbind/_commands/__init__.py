"""What `ltbind probe` and `ltbind tune` do."""
