"""Quantised checkpoints, whatever their host. What a host must do is passed in from hosts/."""
