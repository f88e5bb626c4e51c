"""What dense and sparse products share: options, scales, shapes and the layout rule."""
