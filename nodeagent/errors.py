"""The errors that reach users. Each says what happened and where; its hint says what to do next."""


class NodeagentError(Exception):
    """The base of every error that nodeagent raises on purpose."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n  try: {self.hint}" if self.hint else self.message


class RefusedError(NodeagentError):
    """The request is invalid, or can never be met. Nothing was changed."""


class NotFoundError(RefusedError):
    """The job, node or file does not exist."""


class UnknownCallerError(RefusedError):
    """The token or the certificate is missing, wrong, expired or revoked."""


class DeniedError(RefusedError):
    """The caller is known, and may not do that."""


class ThrottledError(RefusedError):
    """The caller is asking too much at once. The same request may work in a moment."""


class UnavailableError(NodeagentError):
    """The coordinator, or a node, cannot be reached. The same request may work later."""
