"""The census kernel against its twin and a plain-Python oracle. Needs no SGLang."""

import collections
import importlib.util
import os
import random
import subprocess
import sys
import unittest

import torch
import triton

from mla_eviction.census import kernel
from mla_eviction.census.counter import CensusBytes, PageCounter, Row, choose_backend

HAS_GPU = torch.cuda.is_available()
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if HAS_GPU and not INTERPRETED else "cpu"
# bf16, fp8, fp4, DSA and DSA in fp8, for 61 layers.
BYTES_PER_TOKEN = (70_272, 35_136, 19_764, 78_324, 48_068)


def oracle(table, rows, page, pool_pages, bytes_per_token):
    held = [
        [
            (table[row.table_row][at] // page, at >= row.locked_tokens)
            for at in range(0, row.allocated_tokens, page)
            if 0 < table[row.table_row][at] // page <= pool_pages
        ]
        for row in rows
    ]
    holders = collections.Counter(p for pages in held for p, _ in pages)
    private = sum(mine and holders[p] == 1 for pages in held for p, mine in pages)
    size = page * bytes_per_token
    return CensusBytes(
        locked=(len(holders) - private) * size,
        private=private * size,
        saved_by_sharing=(holders.total() - len(holders)) * size,
        padding=sum(-row.allocated_tokens % page for row in rows) * bytes_per_token,
        exclusive=[sum(holders[p] == 1 for p, _ in pages) * size for pages in held],
    )


def random_state(seed):
    """Ragged rows that share prefixes at random, some with corrupt slots."""
    draw = random.Random(seed)
    page = draw.choice([1, 2, 3, 16, 64])
    requests, longest = draw.randint(0, 9), draw.choice([3, 40, 2500 // page])
    pool_pages = (requests + 1) * longest
    free = draw.sample(range(1, pool_pages + 1), pool_pages)
    # Unused slots hold stale ids, as on a server.
    table = [[page] * (longest * page) for _ in range(requests + 2)]
    rows, prefixes = [], [[]]
    for index in draw.sample(range(requests + 2), requests):
        tokens = draw.choice([0, draw.randint(1, longest * page), longest * page])
        count = -(-tokens // page)
        locked = draw.randint(0, tokens // page)
        pages = draw.choice(prefixes)[: draw.choice([locked, draw.randint(0, locked)])]
        pages += [free.pop() for _ in range(count - len(pages))]
        prefixes.append(pages[:locked])
        if pages and seed % 3 == 0:
            pages[-1] = draw.choice([0, -5, pool_pages + 1, 1, pages[0]])
        table[index][: count * page] = [
            p * page + i for p in pages for i in range(page)
        ]
        rows.append(Row(index, tokens, locked * page))
    return table, rows, page, pool_pages, draw.choice(BYTES_PER_TOKEN)


def new_counter(backend, table, page, pool_pages, bytes_per_token):
    slots = torch.as_tensor(table, dtype=torch.int32, device=DEVICE)
    return PageCounter(slots, page, pool_pages * page, bytes_per_token, backend)


def census(backend, table, rows, *shape):
    counter = new_counter(backend, table, *shape)
    counter.start(rows)
    while (result := counter.poll()) is None:
        pass
    return result


class TestTwin(unittest.TestCase):
    backend = "torch"

    def test_a_worked_example(self):
        table = [[0] * 6, [2, 3, 4, 5, 8, 9], [2, 3, 6, 7, 0, 0]]
        self.assertEqual(
            census(self.backend, table, [Row(1, 5, 4), Row(2, 4, 2)], 2, 4, 10),
            CensusBytes(
                locked=40,
                private=40,
                saved_by_sharing=20,
                padding=10,
                exclusive=[40, 20],
            ),
        )

    def test_random_states_agree_with_the_oracle(self):
        for seed in range(120):
            state = random_state(seed)
            self.assertEqual(census(self.backend, *state), oracle(*state), seed)

    def test_a_pool_past_two_to_the_31_bytes(self):
        pool_pages = 1 << 16
        table = torch.arange((pool_pages - 999) * 64, (pool_pages + 1) * 64)[None]
        result = census(
            self.backend, table, [Row(0, 64_000, 0)], 64, pool_pages, 70_272
        )
        self.assertEqual(result.private, 4_497_408_000)

    def test_many_holders_of_one_page(self):
        rows = [Row(index, 1, 1) for index in range(300)]
        result = census(self.backend, [[7]] * 300, rows, 1, 8, 1)
        self.assertEqual(result, CensusBytes(1, 0, 299, 0, [0] * 300))

    @unittest.skipUnless(DEVICE == "cuda", "needs a GPU")
    def test_nothing_waits_for_the_device(self):
        table, rows, *shape = state = random_state(5)
        counter = new_counter(self.backend, table, *shape)
        counter.start(rows)
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            torch.cuda._sleep(1 << 31)  # keeps the stream busy
            counter.start(rows)
            self.assertIsNone(counter.poll())
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        self.assertEqual(counter.poll(), oracle(*state))


@unittest.skipUnless(
    HAS_GPU or INTERPRETED, "needs a GPU; TestWithoutGpu interprets it"
)
class TestKernel(TestTwin):
    backend = "triton"

    @unittest.skipUnless(DEVICE == "cuda", "needs a GPU")
    def test_a_gpu_gets_the_kernel(self):
        self.assertEqual(choose_backend(torch.device("cuda"), 4096), "triton")


@unittest.skipIf(INTERPRETED, "needs Triton's compiler")
class TestWithoutGpu(unittest.TestCase):
    def test_a_cpu_gets_the_twin(self):
        self.assertEqual(choose_backend(torch.device("cpu"), 4096), "torch")

    @unittest.skipUnless(importlib.util.find_spec("numpy"), "it needs numpy")
    def test_the_kernel_under_the_interpreter(self):
        # Triton reads this variable as it is imported, so it takes a new process.
        env = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            [sys.executable, __file__, "-v", "TestKernel"],
            env=os.environ | env,
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertEqual(done.stderr.count("... ok"), 4, done.stderr)

    def test_a_table_over_two_gib_needs_no_second_compile(self):
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import create_function_from_signature

        def variant(bind, rows, width):
            slots = torch.empty(rows, width, dtype=torch.int32, device="meta")
            small = torch.empty(16, dtype=torch.int32, device="meta")
            sizes = (width, rows, rows, kernel.BLOCK)
            return bind(slots, small, small, small, *sizes)[1]

        jit = kernel._census_kernel
        for target in (GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)):
            backend = triton.compiler.make_backend(target)
            bind = create_function_from_signature(jit.signature, jit.params, backend)
            self.assertEqual(variant(bind, 4096, 1 << 18), variant(bind, 1, 1), target)

    def test_the_kernel_compiles_for_each_target(self):
        from triton.backends.compiler import GPUTarget

        names = kernel._census_kernel.arg_names
        signature = {name: "*i32" if name.endswith("_ptr") else "i32" for name in names}
        source = triton.compiler.ASTSource(
            kernel._census_kernel,
            signature | {"BLOCK": "constexpr"},
            {"BLOCK": kernel.BLOCK},
        )
        for target, binary in (
            (GPUTarget("cuda", 80, 32), "cubin"),
            (GPUTarget("cuda", 90, 32), "cubin"),
            (GPUTarget("cuda", 100, 32), "cubin"),
            (GPUTarget("hip", "gfx942", 64), "hsaco"),
        ):
            self.assertTrue(triton.compile(source, target=target).asm[binary], target)


if __name__ == "__main__":
    unittest.main()
