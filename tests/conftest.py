import os

import torch

# Triton reads this when it is first imported, which PyTorch's compiler may do for any test.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
