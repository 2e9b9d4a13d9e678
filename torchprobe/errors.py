"""The errors that reach users as one line."""


class InputError(Exception):
    """A file or folder that cannot be read, or a command that cannot be carried out."""


class OptionError(ValueError):
    """A wrong option or schedule."""
