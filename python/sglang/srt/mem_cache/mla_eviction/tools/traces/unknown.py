"""The one message for a file or folder that has none of the forms that are read."""

LOG_FLAGS = "--log-requests --log-requests-level 3 --log-requests-format json"


def unknown_form(place: object, cause: str) -> ValueError:
    return ValueError(
        f"{place}: {cause}. The forms that are read are our recordings; Mooncake's, "
        "Bailian's, AIPerf's and LMCache's traces, with one JSON object a line; "
        "kv-cache-tester's JSON; TraceLab's JSONL, or its CSV as a single file; and "
        "SGLang's request log. Each is UTF-8 text, gzipped if its name ends in .gz. "
        f"To get a trace of your own traffic, run SGLang with {LOG_FLAGS}."
    )
