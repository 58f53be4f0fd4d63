"""Runs the command line, and writes its inputs."""

import json

from sglang_mla_eviction.tools.cli.main import main

ROWS = [
    {"timestamp": 0, "input_length": 1024, "output_length": 5, "hash_ids": [1, 2]},
    {"timestamp": 900, "input_length": 600, "output_length": 5, "hash_ids": [3, 2]},
    {"timestamp": 900, "input_length": 1500, "output_length": 5, "hash_ids": [1, 2, 4]},
    {
        "timestamp": 2000,
        "input_length": 9000,
        "output_length": 5,
        "hash_ids": [*range(18)],
    },
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def command(capsys, *words):
    status = main([str(word) for word in words])
    printed = capsys.readouterr()
    return status, printed.out if status == 0 else printed.err


def write(path, rows):
    path.write_text(lines(rows))
    return path


def rows_of(requests, **more):
    return [
        {
            "input_length": r.input_length,
            "output_length": r.output_length,
            "hash_ids": r.blocks.tolist(),
            **(
                {"timestamp": r.arrival_ms}
                if r.session is None
                else {"session_id": str(r.session), "delay": r.delay_ms}
            ),
            **more,
        }
        for r in requests
    ]
