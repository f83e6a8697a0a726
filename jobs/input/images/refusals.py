"""Why an image's bytes cannot be had."""

MAX_IMAGE_BYTES = 32 << 20


class Refused(Exception):
    """The arguments are the row's error code, and what is said of the image."""


def forbidden(problem: str) -> Refused:
    return Refused("image_not_allowed", problem)


def unavailable(problem: str) -> Refused:
    return Refused("image_unavailable", problem)


def too_large() -> Refused:
    return Refused("limit_exceeded", f"is past the limit of {MAX_IMAGE_BYTES >> 20} MiB")
