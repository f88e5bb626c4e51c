"""The product: its public faces, and what dense and sparse share."""
