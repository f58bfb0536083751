"""The error that every layer raises for a user's mistake."""


class InputError(Exception):
    """A spec, data file or output is wrong, and trying again will not help.

    The message is shown as it is, so it names the field, or the file and line, and the fix.
    """
