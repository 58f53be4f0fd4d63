"""Counts a real TP2 server's reads from a disk, and its hits after a restart."""

import itertools
import random
import tempfile
from pathlib import Path

from benchlib import cli, host_tier
from benchlib.agents import TOKEN_IDS
from benchlib.settings import OURS, STOCK
from benchlib.testbed import Testbed

from sglang_mla_eviction.tools.reports.tables import format_columns

POLICIES = "write_through", "write_through_selective", "write_back"
LAYERS, RANKS, CONTEXTS_A_POOL = 4, 2, 4


def restart(*, cpu=False, contexts=12, policies=POLICIES):
    """Serves contexts that share a system prompt, of which a pool holds four. Stops the
    server with SIGTERM, and asks a new one for them again."""
    context_tokens, draw = 512 if cpu else 8192, random.Random(0)
    system = draw.choices(TOKEN_IDS, k=context_tokens // 4)
    # The last token never hits, so each has one more than its whole pages.
    own_tokens = context_tokens - len(system) + 1
    prompts = [system + draw.choices(TOKEN_IDS, k=own_tokens) for _ in range(contexts)]

    def measure(bed, policy, setting, store):
        flags = f"--max-total-tokens={CONTEXTS_A_POOL * context_tokens}", *setting.flags
        flags += "--enable-hierarchical-cache", f"--hicache-write-policy={policy}"
        flags += "--hicache-storage-backend=fast_file", f"--file-storage-path={store}"
        flags += "--enable-metrics", "--enable-metrics-for-all-schedulers"
        with bed.serve(LAYERS, *flags, ranks=RANKS) as server:
            outputs = [server.generate(prompt, 4)["output_ids"] for prompt in prompts]
            server.terminate()
        with bed.serve(LAYERS, *flags, ranks=RANKS) as server:
            replies = [server.generate(prompt, 4) for prompt in prompts]
            server.flush_cache()
            pages = sum(host_tier.samples(server, "sglang:prefetch_pgs_sum"))
        hits = sum(reply["meta_info"]["cached_tokens"] for reply in replies)
        differing = sum(
            r["output_ids"] != o for r, o in zip(replies, outputs, strict=True)
        )
        return {
            "Write policy": f"`{policy}`",
            "Setting": setting.label,
            "Hit % after the restart": f"{100 * hits / contexts / context_tokens:.0f}",
            "Pages read by all ranks": f"{pages:,.0f}",
            "Outputs that differ": str(differing),
        }

    with tempfile.TemporaryDirectory() as folder:
        bed, runs = (
            Testbed(Path(folder), cpu),
            itertools.product(policies, (STOCK, OURS)),
        )
        rows = [measure(bed, *run, f"{folder}/{n}") for n, run in enumerate(runs)]
    print(format_columns(rows))


if __name__ == "__main__":
    cli.main(
        restart,
        cpu={"help": "use the CPU platform, and not a GPU"},
        policies={"choices": POLICIES, "nargs": "+"},
    )
