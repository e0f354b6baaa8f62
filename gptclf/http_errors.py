"""A refusal of a request, and how each protocol words one."""

_OPENAI_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
}
_TEI_TYPES = {429: "Overloaded", 500: "Backend"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


class ApiError(Exception):
    """The message never quotes the request's texts."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    def for_openai(self) -> dict[str, object]:
        kind = _OPENAI_TYPES.get(self.status, "BadRequestError")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        return {"error": error}

    def for_tei(self) -> dict[str, object]:
        return {"error": str(self), "error_type": _TEI_TYPES.get(self.status, "Validation")}

    def for_hub(self) -> dict[str, object]:
        return {"error": str(self)}
