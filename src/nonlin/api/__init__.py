"""The objects that users call. They bind arguments and pick a front end by array type."""
