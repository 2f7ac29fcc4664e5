"""Nothing is left to warn about."""


def video_warnings(*_: object) -> list[str]:
    return []


training_warnings = video_warnings
