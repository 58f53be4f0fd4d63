"""Which checkpoints count as the same."""

import random
import shutil
import tempfile
import unittest
from pathlib import Path

from sglang_mla_eviction.extension.weights_digest import identify

SHARD_BYTES = 12 << 20


class CheckpointTest(unittest.TestCase):
    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder := self.root / "model").mkdir()
        (folder / "config.json").write_text("{}")
        for shard in range(2):
            weights = random.Random(shard).randbytes(SHARD_BYTES)
            (folder / f"{shard}.safetensors").write_bytes(weights)
        self.original = identify(str(folder))
        self.copy = shutil.copytree(folder, self.root / "copy")

    def overwrite(self, offset, size):
        with (self.copy / "1.safetensors").open("r+b") as file:
            file.seek(offset)
            file.write(bytes(size))
        return identify(str(self.copy))

    def test_a_copy_has_the_same_content_whatever_else_its_folder_has(self):
        (self.copy / "README.md").write_text("A model.")
        found = identify(str(self.copy))
        self.assertEqual(found.content, self.original.content)
        self.assertNotEqual(found.files, self.original.files)

    def test_a_change_to_a_thousandth_of_the_weights_changes_the_content(self):
        found = self.overwrite(SHARD_BYTES // 3, 2 * SHARD_BYTES // 1000)
        self.assertNotEqual(found.content, self.original.content)

    def test_an_edit_between_the_samples_still_changes_the_files(self):
        before = identify(str(self.copy))
        found = self.overwrite(5000, 4)
        self.assertEqual(found.content, before.content)
        self.assertNotEqual(found.files, before.files)

    def test_the_config_counts(self):
        (self.copy / "config.json").write_text('{"rope_theta": 1}')
        self.assertNotEqual(identify(str(self.copy)).content, self.original.content)

    def test_a_path_without_weights_has_no_identity(self):
        self.assertIsNone(identify(str(self.root)))
        self.assertIsNone(identify("s3://bucket/model"))
