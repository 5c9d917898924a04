"""Writes the HIP variant of one source file with PyTorch's copy of hipify-torch: hipify.py SOURCE OUTPUT."""

import shutil
import sys
import tempfile
from pathlib import Path

from torch.utils.hipify.hipify_python import hipify

source, output = sys.argv[1:]
# hipify writes beside its input, so it gets a copy.
with tempfile.TemporaryDirectory() as folder:
    copy = str(Path(shutil.copy(source, folder)).resolve())
    results = hipify(
        project_directory=folder,
        output_directory=folder,
        extra_files=[copy],
        hipify_extra_files_only=True,
        is_pytorch_extension=True,
        show_progress=False,
    )
    shutil.copy(results[copy].hipified_path, output)
