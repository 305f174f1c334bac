"""The caller's arguments, validated. Start at `inputs.prepare`."""
